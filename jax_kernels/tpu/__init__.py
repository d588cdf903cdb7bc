"""The Pallas TPU backend."""
