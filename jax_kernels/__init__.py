"""The JAX side of torch-bsattn. Internal: it never imports torch and promises no compatibility."""
