"""Megatron as a host of recipes."""

from moe_megatron.recipe.host import MegatronHost

__all__ = ["MegatronHost"]
