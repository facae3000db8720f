"""CUDA C from lowered kernels."""
