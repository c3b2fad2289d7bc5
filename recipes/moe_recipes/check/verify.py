"""`moe-layers verify`: a few steps in the real host, on the parallel layout and on one process."""

import math
import shutil
import tempfile
from pathlib import Path

from moe_layers.monitoring.metrics import Record, keep_steps_up_to, read_metrics
from moe_recipes.check.layout_effects import without_layout_effects
from moe_recipes.check.shrinking import as_overrides, shrunken
from moe_recipes.data.languages import open_corpus
from moe_recipes.hosts import Host
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.cluster import Node
from moe_recipes.run.launch import choose_device, run_with_progress
from moe_recipes.run.memory import require_room
from moe_recipes.run.preparing import prepare
from moe_recipes.run.pretrained import start as pretrained
from moe_recipes.run.train import checked_host

TOLERANCE = 2e-5
# Adam turns rounding noise into steps of full size. At this rate the two runs' weights stay equal
# enough for the later steps to be compared as strictly as the first.
_LEARNING_RATE = 1e-7
_NOT_VERIFIED = ("eval_every", "keep_checkpoints", "wandb", "schedule", "min_lr", "decay_steps")
_LOADS = "tokens per expert"
_COMPARED = {"loss": "loss", "indexers' loss": "indexer_loss", "gradient norm": "grad_norm"}


def verify(recipe: Recipe, steps: int, shrink: bool) -> int:
    """Compare the recipe's parallel layout with one process, and print the differences.

    Each runs once. Where two experts nearly tie, the one process replays the layout's choice.

    Args:
        recipe: the run to check. Nothing is written to its `out`.
        steps: how many optimizer steps to compare.
        shrink: whether to use a tiny model on the same parallel layout.

    Returns:
        The exit status: 0 if all differences are within `TOLERANCE`.
    """
    host = checked_host(recipe)
    host.gradient_flags(recipe.folder)  # a host without them is refused before any work
    if recipe.parallel.ranks == 1:
        print("nothing is split, so this only shows that a run repeats: add parallel.expert=2")
    recipe, reasons = without_layout_effects(recipe, host)
    for key, reason in reasons.items():
        print(f"switched off: {key}, because {reason}")
    if shrink:
        recipe, changes = shrunken(recipe)
        print("shrunk to:", *as_overrides(changes))
    settings = {"train.steps": steps, "train.stop_after": None, "train.lr": _LEARNING_RATE}
    if recipe.attention and recipe.attention.dense_steps:  # so that both stages are compared
        settings["attention.dense_steps"] = 1
    settings |= dict.fromkeys(f"train.{name}" for name in _NOT_VERIFIED)
    recipe = with_values(recipe, settings | {"train.warmup_steps": 0, "parallel.nodes": 1})
    pretrained.check_source(recipe)
    (corpus := open_corpus(recipe)).check_beginning()
    device = choose_device(recipe)
    for one in (recipe, with_values(recipe, {"parallel": None})):
        require_room(one, host, host.vocab_size(recipe, corpus), device)
    from moe_layers.monitoring import route_replay  # it loads torch

    folder = Path(tempfile.mkdtemp(prefix="moe-layers-verify-"))
    split = with_values(recipe, {"out": str(folder / "layout")})
    alone = with_values(recipe, {"out": str(folder / "one-process"), "parallel": None})
    route_replay.replay_from(_dump(split), _dump(alone))
    if _run(split, host, device) or _run(alone, host, device):
        return 1
    differences = _differences(split, alone)
    print(_table(differences, recipe))
    if ties := route_replay.replayed_ties(_dump(alone)):
        print(f"near ties at which the one process replayed the layout's choice: {ties}")
    elif ties is None and differences.get(_LOADS):
        print(f"host={recipe.host} has no RouteReplay, so a near tie may be the cause")
    if max(differences.values()) > TOLERANCE:
        print(f"MISMATCH: both runs are in {folder}")
        return 1
    shutil.rmtree(folder)
    print("OK: the layout matches one process")
    return 0


def _dump(recipe: Recipe) -> Path:
    return recipe.folder / "gradients"


def _run(recipe: Recipe, host: Host, device: str) -> int:
    recipe.folder.mkdir(parents=True, exist_ok=True)
    prepare(host, corpus := open_corpus(recipe), recipe)
    pretrained.write_start(recipe)
    keep_steps_up_to(recipe.metrics, 0)
    command = host.command(recipe, device, host.vocab_size(recipe, corpus))
    return run_with_progress([*command, *host.gradient_flags(_dump(recipe))], recipe, 0, Node())


def _differences(split: Recipe, alone: Recipe) -> dict[str, float]:
    """The largest of any step, by the table's labels."""
    from moe_layers.monitoring.gradient_dump import largest_differences

    worst: dict[str, float] = {}
    for found, expected in zip(
        read_metrics(split.metrics)[0], read_metrics(alone.metrics)[0], strict=True
    ):
        of_step = {
            label: abs(found[key] - expected[key]) / abs(expected[key])
            for label, key in _COMPARED.items()
            if key in expected
        }
        if "tokens_per_expert" in expected:
            of_step[_LOADS] = _rerouted(found, expected)
        gradients = largest_differences(_dump(split), _dump(alone), found["step"])
        of_step |= {f"gradients: {kind}": error for kind, error in gradients.items()}
        for label, error in of_step.items():
            worst[label] = max(worst.get(label, 0), math.inf if math.isnan(error) else error)
    return worst


def _rerouted(found: Record, expected: Record) -> float:
    """The largest share of a layer's choices that went to other experts."""
    layers = zip(found["tokens_per_expert"], expected["tokens_per_expert"], strict=True)
    return max(
        sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / max(2 * sum(theirs), 1)
        for ours, theirs in layers
    )


def _table(differences: dict[str, float], recipe: Recipe) -> str:
    parallel = recipe.parallel
    chunks = f" x {parallel.virtual_pipeline} chunks" * (parallel.virtual_pipeline > 1)
    chunks += f", context {parallel.context}" * (parallel.context > 1)
    title = (
        f"\nlargest relative difference from one process in {recipe.train.steps} steps, at data "
        f"{parallel.data_size}, expert {parallel.expert}, tensor {parallel.tensor}, expert-tensor "
        f"{parallel.expert_tensor_size}, pipeline {parallel.pipeline}{chunks} "
        f"(allowed: {TOLERANCE}):"
    )
    rows = [
        f"  {label:<24}{error:9.1e}  {'ok' if error <= TOLERANCE else 'MISMATCH'}"
        for label, error in differences.items()
    ]
    return "\n".join([title, *rows])
