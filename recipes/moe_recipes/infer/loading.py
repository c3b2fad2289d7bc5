"""`moe-layers eval` and `generate`: a run's latest checkpoint, in one process."""

import torch

from moe_recipes.hosts import Host, LanguageModel
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def open_latest(host: Host, recipe: Recipe) -> LanguageModel:
    with quiet():
        model = host.open_model(host.latest_checkpoint(recipe), recipe.prepared, recipe)
    model.module.to(DEVICE)
    return model
