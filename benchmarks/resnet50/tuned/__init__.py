"""ResNet-50's fused kernels, in Triton."""
