"""PyTorch's own ops: runs anywhere, and is the reference for the other back ends."""
