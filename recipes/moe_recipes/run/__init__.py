"""Launch a host's training command, follow it, and resume it."""
