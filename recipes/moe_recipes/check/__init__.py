"""`moe-layers verify` and `doctor`."""
