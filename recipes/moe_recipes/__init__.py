"""YAML recipes and the `moe-layers` command. Hosts are found by entry point."""
