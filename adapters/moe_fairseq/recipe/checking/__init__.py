"""The start of a run without its data, for `moe-layers check` and `--dry-run`."""
