"""Judges the arguments of a stock script: at its start, and for `moe-layers check`."""
