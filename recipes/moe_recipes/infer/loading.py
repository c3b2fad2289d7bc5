"""Load a run's model for `eval` and `generate`."""

from pathlib import Path

import torch

from moe_layers.options import ConfigError
from moe_recipes.hosts import Host, LanguageModel
from moe_recipes.quiet import quiet
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.memory import require_room_for_weights
from moe_recipes.run.preparing import require_whole_data
from moe_recipes.run.resume import verify_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_run(
    host: Host, recipe: Recipe, precision: str = "fp32", checkpoint: Path | None = None
) -> None:
    """Refuse a run that is damaged, or whose weights in `precision` do not fit on `DEVICE`."""
    if recipe.translates and precision != "fp32":
        raise ConfigError(
            f"--precision {precision} is for language models, and this one translates: leave it out"
        )
    require_whole_data(recipe)
    require_room_for_weights(recipe, host, DEVICE, precision)
    if host.checkpoint_format:
        verify_checkpoint(checkpoint or recipe.folder)


def checked_checkpoint(
    host: Host, recipe: Recipe, precision: str, best: bool, chosen: Path | None = None
) -> Path:
    """Return the run's latest checkpoint, its `best` or the `chosen`, after `check_run`."""
    chosen = host.best_checkpoint(recipe)[0] if best else chosen
    check_run(host, recipe, precision, chosen)
    return chosen or host.latest_checkpoint(recipe)


def open_latest(
    host: Host, recipe: Recipe, precision: str = "fp32", checkpoint: Path | None = None
) -> LanguageModel:
    """Return the language model of the latest checkpoint, or of `checkpoint`, on `DEVICE`."""
    open_model = host.open_model_in_bf16 if precision == "bf16" else host.open_model
    with quiet():
        model = open_model(checkpoint or host.latest_checkpoint(recipe), recipe.prepared, recipe)
    model.module.to(DEVICE)
    return model
