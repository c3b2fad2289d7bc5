"""The experts and the attention of a transformers model, on our kernels."""
