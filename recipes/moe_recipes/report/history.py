"""A run's logs, averaged down to as many points as a chart can show."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_layers.monitoring.metrics import each_record, read_ends, timing_file
from moe_layers.options import ConfigError
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run import resume

_POINTS = 400

Curve = tuple[list[float], list[float]]  # steps and values


class History(NamedTuple):
    """What the report shows of one run."""

    recipe: Recipe
    last: dict[str, Any]
    curves: dict[str, Curve]
    loads: list[Any]  # for each MoE layer, [points, experts]
    held_out: dict[str, Any]


def _averaged(path: Path, keys: tuple[str, ...], stride: int) -> dict[str, Curve]:
    sums: dict[str, dict[int, Any]] = {key: {} for key in keys}
    for record in each_record(path):
        point = (record["step"] - 1) // stride
        for key in keys:
            value = record.get(key)
            if isinstance(value, int | float) and math.isfinite(value):
                sums[key][point] = sums[key].get(point, 0) + np.array([1, record["step"], value])
    return {
        key: ([s / n for n, s, _ in points.values()], [v / n for n, _, v in points.values()])
        for key, points in sums.items()
        if points
    }


def _loads(path: Path, last: dict[str, Any], stride: int) -> list[Any]:
    points = -(-last["step"] // stride)
    loads = [np.zeros((points, len(load))) for load in last.get("tokens_per_expert", ())]
    for record in each_record(path):
        for total, load in zip(loads, record.get("tokens_per_expert", ()), strict=False):
            if record["step"] <= last["step"]:  # the run may be going on
                total[(record["step"] - 1) // stride] += load
    return loads


def read_history(out: str) -> History:
    """Return the history of the run in the folder `out`, which may still be training."""
    recipe = resume.recipe_of_run(out)
    if not (ends := read_ends(recipe.metrics)):
        raise ConfigError(f"{recipe.metrics} holds no step yet: train first")
    last = ends[1]
    stride = -(-last["step"] // _POINTS)
    curves = _averaged(recipe.metrics, ("loss", "balance_loss", "dropped", "grad_norm"), stride)
    curves |= _averaged(timing_file(recipe.metrics), ("tokens_per_second",), stride)
    try:
        held_out = json.loads((recipe.folder / "eval.json").read_text())
    except (OSError, ValueError):
        held_out = {}
    return History(recipe, last, curves, _loads(recipe.metrics, last, stride), held_out)
