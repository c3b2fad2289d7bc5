"""Every compatibility patch of transformers. None changes a model without our attention layouts."""

from moe_layers.compat.registry import patches_of

PATCHES = patches_of("transformers")
