"""The plain XLA backend: the default without a TPU."""
