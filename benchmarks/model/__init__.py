"""The modelled time of a TPU program, from the compiler's schedule."""
