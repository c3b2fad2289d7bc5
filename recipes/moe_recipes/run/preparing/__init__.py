"""`OUT/data`: the corpus in the host's format, made once for each content."""

from moe_recipes.run.preparing.checks import require_same_data, require_whole_data
from moe_recipes.run.preparing.folders import prepare

__all__ = ["prepare", "require_same_data", "require_whole_data"]
