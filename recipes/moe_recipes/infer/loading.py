"""Load a run's model for `eval` and `generate`."""

import torch

from moe_recipes.hosts import Host, LanguageModel
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.memory import require_room_for_weights
from moe_recipes.run.preparing import require_whole_data
from moe_recipes.run.resume import verify_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_run(host: Host, recipe: Recipe) -> None:
    """Refuse a run that is damaged, or whose weights do not fit on `DEVICE`."""
    require_whole_data(recipe)
    require_room_for_weights(recipe, host, DEVICE)
    if host.checkpoint_format:
        verify_checkpoint(recipe.folder)


def open_latest(host: Host, recipe: Recipe) -> LanguageModel:
    """Return the language model of the run's latest checkpoint, on `DEVICE`."""
    with quiet():
        model = host.open_model(host.latest_checkpoint(recipe), recipe.prepared, recipe)
    model.module.to(DEVICE)
    return model
