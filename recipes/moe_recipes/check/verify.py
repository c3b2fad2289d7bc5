"""`moe-layers verify`: a few steps through the real host, on the layout and on one process."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from moe_layers.monitoring.metrics import keep_steps_up_to, read_metrics
from moe_recipes.check.layout_effects import without_layout_effects
from moe_recipes.check.shrinking import as_overrides, shrunken
from moe_recipes.data.corpus import Corpus
from moe_recipes.hosts import Host
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.cluster import Node
from moe_recipes.run.launch import choose_device, run_with_progress
from moe_recipes.run.preparing import prepare
from moe_recipes.run.train import checked_host

TOLERANCE = 2e-5
# Adam turns rounding noise into steps of full size. At this rate the two runs' weights stay equal
# enough for the later steps to be compared as strictly as the first.
_LEARNING_RATE = 1e-7
_ATTEMPTS = 3


class _HostFailed(Exception):
    pass


class _Comparison(NamedTuple):
    differences: dict[str, float]
    rerouted: float  # the largest share of a step's choices that went to other experts


def verify(recipe: Recipe, steps: int, shrink: bool) -> int:
    """Returns the exit status."""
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
    recipe = with_values(recipe, settings | {"train.warmup_steps": 0, "parallel.nodes": 1})
    Corpus(recipe).glance()
    device = choose_device(recipe)

    folder = Path(tempfile.mkdtemp(prefix="moe-layers-verify-"))
    try:
        for attempt in range(_ATTEMPTS):
            seeded = with_values(recipe, {"train.seed": recipe.train.seed + attempt})
            differences, rerouted = _compare(seeded, host, device, folder / str(attempt))
            matches = max(differences.values()) <= TOLERANCE
            print(_table(differences, recipe))
            if matches or not 0 < rerouted < 0.002:
                break
            print("A few tokens chose other experts, as rounding can cause at a tie: another seed.")
    except _HostFailed:
        return 1
    if matches:
        shutil.rmtree(folder)
    print(
        "OK: the layout matches one process" if matches else f"MISMATCH: both runs are in {folder}"
    )
    return 0 if matches else 1


def _run(recipe: Recipe, host: Host, device: str) -> None:
    recipe.folder.mkdir(parents=True)
    prepare(host, corpus := Corpus(recipe), recipe)
    keep_steps_up_to(recipe.metrics, 0)
    command = host.command(recipe, device, host.vocab_size(recipe, corpus))
    command += host.gradient_flags(recipe.folder / "gradients")
    if run_with_progress(command, recipe, 0, Node()):
        raise _HostFailed


def _compare(recipe: Recipe, host: Host, device: str, folder: Path) -> _Comparison:
    from moe_layers.monitoring.gradient_dump import largest_differences  # it loads torch

    split = with_values(recipe, {"out": str(folder / "layout")})
    alone = with_values(recipe, {"out": str(folder / "one-process"), "parallel": None})
    for run in (split, alone):
        _run(run, host, device)
    worst: dict[str, float] = {}
    rerouted = 0.0
    for found, expected in zip(
        read_metrics(split.metrics)[0], read_metrics(alone.metrics)[0], strict=True
    ):
        of_step = {
            label: abs(found[key] - expected[key]) / abs(expected[key])
            for label, key in (("loss", "loss"), ("gradient norm", "grad_norm"))
        }
        gradients = largest_differences(
            split.folder / "gradients", alone.folder / "gradients", found["step"]
        )
        of_step |= {f"gradients: {kind}": error for kind, error in gradients.items()}
        for label, error in of_step.items():
            worst[label] = max(worst.get(label, 0), math.inf if math.isnan(error) else error)
        loads = (record.get("tokens_per_expert", ()) for record in (found, expected))
        for ours, theirs in zip(*loads, strict=True):
            moved = sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / 2
            rerouted = max(rerouted, moved / sum(theirs))
    return _Comparison(worst, rerouted)


def _table(differences: dict[str, float], recipe: Recipe) -> str:
    parallel = recipe.parallel
    title = (
        f"\nlargest relative difference from one process in {recipe.train.steps} steps, at data "
        f"{parallel.data_size}, expert {parallel.expert}, tensor {parallel.tensor}, expert-tensor "
        f"{parallel.expert_tensor_size}, pipeline {parallel.pipeline} (allowed: {TOLERANCE}):"
    )
    rows = [
        f"  {label:<24}{error:9.1e}  {'ok' if error <= TOLERANCE else 'MISMATCH'}"
        for label, error in differences.items()
    ]
    return "\n".join([title, *rows])
