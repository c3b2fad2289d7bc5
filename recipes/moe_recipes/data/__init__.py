"""From a user's corpus to the host's own files."""
