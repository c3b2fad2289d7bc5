"""Change a recipe so that it fits a laptop, or can be compared with one process."""

import math
import re
from dataclasses import replace
from typing import Any

from moe_layers.options import as_text
from moe_recipes.hosts import Host
from moe_recipes.recipe import schema
from moe_recipes.recipe.schema import Recipe

_RANDOM = "ranks draw other random numbers than one process"
_RANDOM_FLAG = re.compile(r"--[\w-]*(dropout|layerdrop|noise|jitter)(-eps)?(=|$)")
_RANDOM_KEYS = {
    "moe.noise.jitter": 0.0,
    "moe.noise.logits": 0.0,
    "moe.noise.first_expert": "best",
    "moe.noise.second_expert": "best",
    "moe.noise.output_masking": 0.0,
    "moe.capacity.overflow": "position",
}
_HALF_FLAG = re.compile(r"--(memory-efficient-)?(bf16|fp16|amp)$")


def with_values(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """A key may be a whole section, to be set to None."""
    values = {
        key: value
        for key, value in schema.values_of(recipe).items()
        if not any(key.startswith(f"{section}.") for section in changes)
    }
    return schema.build(values | changes, recipe.host_args)


def without_layout_effects(recipe: Recipe, host: Host) -> tuple[Recipe, dict[str, str]]:
    """Switch off what depends on the layout by nature. Returns the reason for each setting too."""
    values = schema.values_of(recipe)
    reasons = {key: _RANDOM for key, value in values.items() if key.endswith("dropout") and value}
    changes: dict[str, Any] = dict.fromkeys(reasons, 0.0)
    for key, plain in _RANDOM_KEYS.items():
        if values[key] not in (None, plain) and (plain != "position" or values[key] == "random"):
            changes[key], reasons[key] = plain, _RANDOM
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


def shrunken(recipe: Recipe) -> tuple[Recipe, dict[str, Any]]:
    """A model for a laptop, on the same layout. Returns the keys that changed too."""
    parallel, model, moe = recipe.parallel, recipe.model, recipe.moe
    tensor = math.lcm(parallel.tensor, parallel.expert_tensor_size)
    every = min(model.moe_every, 2)
    layers = math.lcm(parallel.pipeline, every, 2)
    small: dict[str, Any] = {
        **dict.fromkeys([*schema.PATH_LISTS, "data.binarized", "data.tokenizer"]),
        "model.vocab_size": None,
        "model.layers": layers,
        "model.encoder_layers": 2 if recipe.translates else 0,
        "model.dense_layers": min(model.dense_layers, 1),
        "model.kv_heads": model.kv_heads and parallel.tensor,
        "model.head_dim": model.head_dim and 16,
        "train.init_from": None,
        "model.moe_every": every,
        "model.heads": 2 * parallel.tensor,
        "model.dim": 16 * tensor,
        "model.ffn_dim": 16 * tensor,
        "data.sequence_length": 32 * parallel.tensor,
        "train.micro_batch": min(recipe.train.micro_batch, 2),
        "train.micro_batches": min(recipe.train.micro_batches, 2 * parallel.data_size),
    }
    if moe:
        enough = parallel.expert * math.ceil(2 * moe.top_k / parallel.expert)
        if moe.routing.groups == 1:
            small["moe.num_experts"] = min(moe.num_experts, max(enough, 2 * parallel.expert))
        small["moe.shared.hidden_dim"] = min(moe.shared.hidden_dim, 8 * tensor)
        small["moe.hidden_dim"] = 8 * tensor
    if counts := model.experts_per_layer:
        shape = replace(model, moe_every=every, dense_layers=small["model.dense_layers"])
        needed = sum(len(shape.moe_positions(n)) for n in (layers, small["model.encoder_layers"]))
        small["model.experts_per_layer"] = (counts * needed)[:needed]
    if sparse := recipe.attention:  # still several blocks, or the layout would be dense
        small["data.sequence_length"] = math.lcm(6 * (sparse.block or 16), parallel.tensor)
        small |= dict.fromkeys(["attention.layers", "attention.max_seq_length"])
    before = schema.values_of(recipe)
    changes = {key: value for key, value in small.items() if value != before[key]}
    return with_values(recipe, changes), changes


def as_overrides(changes: dict[str, Any]) -> list[str]:
    return [
        f"{key}={'null' if value is None else value if isinstance(value, str) else as_text(value)}"
        for key, value in changes.items()
    ]


def for_a_trial(recipe: Recipe) -> list[str]:
    """The overrides that make a recipe a few small steps of one process, in a folder of its own."""
    train = recipe.train
    changes = {
        "out": f"{recipe.out.rstrip('/')}_shrunk",
        "parallel": None,
        "train.device": "cpu" if train.device == "cpu" else "auto",
        "train.steps": min(train.steps, 20),
        "train.warmup_steps": min(train.warmup_steps, 2),
    }
    return as_overrides(changes | shrunken(with_values(recipe, changes))[1])
