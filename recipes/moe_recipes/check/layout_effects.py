"""Switch off the settings whose results depend on the parallel layout by design."""

import re
from dataclasses import replace
from typing import Any

from moe_recipes.hosts import Host
from moe_recipes.recipe import schema
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.schema import Recipe

_RANDOM = "ranks draw different random numbers from those of one process"
_RANDOM_FLAG = re.compile(r"--[\w-]*(dropout|layerdrop|noise|jitter)(-eps)?(=|$)")
_RANDOM_KEYS = {
    "moe.routing.random_logits": False,
    "moe.noise.jitter": 0.0,
    "moe.noise.logits": 0.0,
    "moe.noise.first_expert": "best",
    "moe.noise.second_expert": "best",
    "moe.noise.output_masking": 0.0,
    "moe.capacity.overflow": "position",
}
_HALF_FLAG = re.compile(r"--(memory-efficient-)?(bf16|fp16|amp)$")


def without_layout_effects(recipe: Recipe, host: Host) -> tuple[Recipe, dict[str, str]]:
    """Return a recipe that any parallel layout must compute alike, and what was switched off.

    Returns:
        The recipe, and the reason for each key or flag that was changed.
    """
    values = schema.values_of(recipe)
    reasons = {key: _RANDOM for key, value in values.items() if key.endswith("dropout") and value}
    changes: dict[str, Any] = dict.fromkeys(reasons, 0.0)
    for key, plain in _RANDOM_KEYS.items():
        if values[key] not in (None, plain) and (plain != "position" or values[key] == "random"):
            changes[key], reasons[key] = plain, _RANDOM
    if values["moe.capacity.overflow"] in ("score", "batch_priority"):
        changes["moe.capacity.overflow"] = "position"
        reasons["moe.capacity.overflow"] = (
            "rounding can reorder two tokens with nearly equal scores"
        )
    if recipe.moe and recipe.moe.losses.load_importance:
        changes["moe.losses.load_importance"] = 0.0
        reasons["moe.losses.load_importance"] = "it needs noise"
    if recipe.moe and recipe.moe.losses.global_batch:
        changes["moe.losses.global_batch"] = 0.0
        reasons["moe.losses.global_batch"] = "a microbatch sees the load of those that ran before"
    for key, reason in host.depends_on_layout(recipe).items():
        changes = {inner: value for inner, value in changes.items() if not inner.startswith(key)}
        changes[key], reasons[key] = None, reason
    if recipe.train.precision != "fp32":
        changes["train.precision"] = "fp32"
        reasons["train.precision"] = "its rounding would hide small faults"

    kept, words = [], iter(recipe.host_args)
    for word in words:
        if _RANDOM_FLAG.match(word):
            reasons[word.partition("=")[0]] = _RANDOM
            if "=" not in word:
                next(words, None)
        elif _HALF_FLAG.match(word):
            reasons[word] = "its rounding would hide small faults"
        else:
            kept.append(word)
    return replace(with_values(recipe, changes), host_args=tuple(kept)), reasons
