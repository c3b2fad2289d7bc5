"""Triton kernels for CUDA, compiled on first use."""
