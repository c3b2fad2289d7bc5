"""Judges a command without running it, for `moe-layers check` and `--dry-run`."""
