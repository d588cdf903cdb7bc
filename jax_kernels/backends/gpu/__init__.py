"""The Pallas GPU backend, on Triton."""
