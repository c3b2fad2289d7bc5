"""`moe-layers plan`: memory and traffic of each parallel layout."""
