"""What our flags and Megatron's ask of the sparse attention."""
