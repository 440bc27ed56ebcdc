"""Mask R-CNN's fused kernels, in Triton."""
