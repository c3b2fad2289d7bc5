"""Our layers in the host's checkpoints."""
