"""A model of a TPU that needs JAX alone. `program.replay` counts what a function does, and `timing` prices that."""
