"""The operator, its self-check, and the kernels that several benchmarks share."""
