"""`moe-layers eval`, `generate` and `export`."""
