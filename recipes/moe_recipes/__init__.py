"""YAML recipes and the `moe-layers` command. Hosts are found by entry point."""

from moe_recipes import aliases

aliases.install()
