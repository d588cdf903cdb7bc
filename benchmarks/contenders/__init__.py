"""What the benchmarks time: our kernels and their peers."""
