"""What the TPU compiler can tell without a TPU."""
