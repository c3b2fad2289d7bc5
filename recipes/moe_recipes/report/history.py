"""A run's logs, averaged down to as many points as a chart can show."""

import collections
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_layers.monitoring.metrics import each_record, read_ends, timing_file, validation_file
from moe_layers.options import ConfigError
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.report.finding import find_metrics
from moe_recipes.run import resume

_POINTS = 400
_OF_A_STEP = (
    "loss", "valid_loss", "lr", "balance_loss", "dropped", "grad_norm", "mtp_loss",
    "indexer_loss", "indexer_recall",
)  # fmt: skip
OF_A_CORPUS = "valid_loss/"  # begins the key of its curve

Curve = tuple[list[float], list[float]]  # steps and values


class History(NamedTuple):
    """What the report shows of one run."""

    recipe: Recipe | None  # None for a run of the host's own command
    last: dict[str, Any]
    curves: dict[str, Curve]
    loads: list[Any]  # for each MoE layer, [points, experts]
    held_out: dict[str, Any]
    name: str
    folder: Path
    validated: dict[str, Any]  # the latest record of the validation file


def _averaged(path: Path, keys: tuple[str, ...], stride: int) -> dict[str, Curve]:
    sums: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for record in each_record(path):
        point = (record["step"] - 1) // stride
        values = {key: record.get(key) for key in keys}
        values |= {OF_A_CORPUS + name: x for name, x in record.get("valid_losses", {}).items()}
        for key, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):
                sums[key][point] = sums[key].get(point, 0) + np.array([1, record["step"], value])
    return {
        key: ([s / n for n, s, _ in points.values()], [v / n for n, _, v in points.values()])
        for key, points in sums.items()
    }


def _loads(path: Path, last: dict[str, Any], stride: int) -> list[Any]:
    points = -(-last["step"] // stride)
    loads = [np.zeros((points, len(load))) for load in last.get("tokens_per_expert", ())]
    for record in each_record(path):
        for total, load in zip(loads, record.get("tokens_per_expert", ()), strict=False):
            if record["step"] <= last["step"]:  # the run may be going on
                total[(record["step"] - 1) // stride] += load
    return loads


def _validation(path: Path, last_step: int) -> tuple[dict[str, Curve], dict[str, Any]]:
    """Records after `last_step` are an interrupted run's."""
    bleu: Curve = ([], [])
    latest: dict[str, Any] = {}
    for record in (record for record in each_record(path) if record["step"] <= last_step):
        latest = record
        if "bleu" in record:
            bleu[0].append(record["step"])
            bleu[1].append(record["bleu"])
    return {"bleu": bleu} if bleu[0] else {}, latest


def _latest_held_out(metrics: Path, evaluated: dict[str, Any]) -> dict[str, Any]:
    """What `eval` stored, unless training has validated a later step."""
    validated = (one for one in each_record(metrics) if "valid_loss" in one)
    for one in collections.deque(validated, 1):
        if one["step"] > evaluated.get("step", -1):
            loss = one["valid_loss"]
            return {"step": one["step"], "loss": loss, "perplexity": math.exp(min(loss, 700))}
    return evaluated


def read_history(out: str) -> History:
    """Return the history of a run, which may still be training.

    Args:
        out: a recipe's `out`, or what `find_metrics` takes.
    """
    is_recipe = ((path := expand_home(out)) / resume.SETTINGS_FILE).is_file()
    recipe = resume.recipe_of_run(out) if is_recipe else None
    metrics = recipe.metrics if recipe else find_metrics(path)
    if not (ends := read_ends(metrics)):
        raise ConfigError(f"{metrics} holds no step yet: train first")
    last = ends[1]
    stride = -(-last["step"] // _POINTS)
    curves = _averaged(metrics, _OF_A_STEP, stride)
    curves |= _averaged(timing_file(metrics), ("tokens_per_second", "tflops_per_device"), stride)
    bleu, validated = _validation(validation_file(metrics), last["step"])
    try:
        held_out = json.loads((path / "eval.json").read_text()) if recipe else {}
    except (OSError, ValueError):
        held_out = {}
    held_out = _latest_held_out(metrics, held_out)
    folder, loads = path if path.is_dir() else path.parent, _loads(metrics, last, stride)
    return History(recipe, last, curves | bleu, loads, held_out, out, folder, validated)


def layer_names(history: History) -> list[str]:
    """Return each MoE layer's place in the model, such as `encoder.layers.1`; "" if unknown."""
    names = [name.removesuffix(".moe_layer") for name in history.last.get("layers", ())]
    if not names and (recipe := history.recipe) and recipe.translates:  # it is an older run
        depths = {"encoder": recipe.model.encoder_layers, "decoder": recipe.model.layers}
        names = [
            f"{stack}.layers.{at}"
            for stack, depth in depths.items()
            for at in recipe.model.moe_positions(depth)
        ]
    return names if len(names) == len(history.loads) else [""] * len(history.loads)
