"""A training run: the loop, the trainer, and the workload that a benchmark gives them."""
