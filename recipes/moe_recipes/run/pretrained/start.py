"""`OUT/start`: the checkpoint in the host's format, with the recipe's experts."""

import dataclasses
import json
import shutil
import sys

from moe_layers.monitoring.metrics import replace_text
from moe_layers.options import ConfigError, flatten
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.pretrained import keys


def _has_saved(recipe: Recipe) -> bool:
    return any(recipe.checkpoints.glob("*"))


def require_source(recipe: Recipe) -> None:
    """Refuse `model.from_checkpoint` without a checkpoint."""
    if recipe.model.from_checkpoint and not recipe.train.init_from:
        raise ConfigError(
            "train.init_from is missing, and model.from_checkpoint needs it: give a Hugging Face "
            "name, a folder of transformers, or a checkpoint of Megatron"
        )


def check_source(recipe: Recipe) -> None:
    """Refuse a run whose first weights are needed and missing."""
    require_source(recipe)
    source = recipe.train.init_from
    if recipe.model.from_checkpoint or not source or _has_saved(recipe):
        return
    if not expand_home(source).exists():
        raise ConfigError(
            f"train.init_from={source} does not exist: give a checkpoint. A Hugging Face name "
            "needs model.from_checkpoint=true, as in the recipe megatron_upcycle"
        )


def write_start(recipe: Recipe) -> None:
    """Write `recipe.first_weights`, if they must be made and the run has not saved yet."""
    source, target = recipe.train.init_from, recipe.first_weights
    if not (recipe.model.from_checkpoint and source and target) or _has_saved(recipe):
        return
    from moe_layers.convert import converting, finding, hub  # these load torch
    from moe_layers.convert.transforms.upcycling import upcycled

    if target.exists() and not (recipe.folder / keys.SOURCE_FILE).exists():
        raise ConfigError(f"{target} holds files that are not ours: use another `out`")
    found = finding.find(hub.local_copy(source))
    if found.path.resolve().is_relative_to(target.resolve()):
        raise ConfigError(f"train.init_from={source} would be replaced: use another `out`")
    weights, done = converting.read_verified(found), "converted"
    if recipe.moe and not weights.layers:
        if recipe.train.precision == "fp32":  # scaling slices in half precision would round them
            wide = {
                key: tensor.map(lambda values: values.float())
                for key, tensor in weights.tensors.items()
                if ".mlp.linear_fc2." in key
            }
            weights = dataclasses.replace(weights, tensors=weights.tensors | wide)
        options = {path: one for path, one in flatten(recipe.moe).items() if one is not None}
        positions = recipe.model.moe_positions(recipe.model.layers)
        counts = {at: one.num_experts for at, one in zip(positions, recipe.moe_layers, strict=True)}
        weights, done = upcycled(weights, options, 1, recipe.train.seed, counts), "upcycled"
    replace_text(recipe.folder / keys.SOURCE_FILE, json.dumps(keys.describe(source), indent=2))
    converting.write_for_host(weights, target)
    print(f"model: {source} is {done} in {target}", file=sys.stderr)


def remove_start(recipe: Recipe) -> None:
    """Free the space of what `write_start` wrote, once the run has a checkpoint of its own."""
    if recipe.model.from_checkpoint and recipe.first_weights and _has_saved(recipe):
        shutil.rmtree(recipe.first_weights, ignore_errors=True)
