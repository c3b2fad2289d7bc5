"""Load a run's model for `eval` and `generate`."""

import torch

from moe_recipes.hosts import Host, LanguageModel
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def open_latest(host: Host, recipe: Recipe) -> LanguageModel:
    """Return the language model of the run's latest checkpoint, on `DEVICE`."""
    with quiet():
        model = host.open_model(host.latest_checkpoint(recipe), recipe.prepared, recipe)
    model.module.to(DEVICE)
    return model
