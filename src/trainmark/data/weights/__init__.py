"""Finds, reads and writes model weights, without executing any code from a file."""
