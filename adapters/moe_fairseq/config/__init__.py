"""The host's flags as our options."""
