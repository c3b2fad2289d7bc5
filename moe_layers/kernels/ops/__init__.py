"""The kernels as torch custom ops, with their gradients and self-checks."""
