"""Shared Triton kernels. They are imported only when a fused implementation is about to run."""
