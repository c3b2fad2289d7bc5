"""`moe-layers plan`: what each parallel layout costs, and which are the fastest that fit."""
