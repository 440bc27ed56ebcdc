"""BERT's fused kernels, in Triton."""
