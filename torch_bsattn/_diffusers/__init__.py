"""What `diffusers.apply` does to a model."""
