"""Our part in the host's training step."""
