"""Our modules inside the host's model."""
