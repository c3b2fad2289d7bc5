"""`--shrink`: a copy of a recipe that fits a laptop."""

import math
from dataclasses import replace
from typing import Any

from moe_layers.options import as_text
from moe_recipes.data import samples
from moe_recipes.recipe import schema
from moe_recipes.recipe.building import with_values
from moe_recipes.recipe.schema import Recipe


def shrunken(recipe: Recipe) -> tuple[Recipe, dict[str, Any]]:
    """Return a tiny model on the same parallel layout, and the new values of the changed keys."""
    parallel, model, moe = recipe.parallel, recipe.model, recipe.moe
    tensor = math.lcm(parallel.tensor, parallel.expert_tensor_size)
    every = min(model.moe_every, 2)
    layers = math.lcm(parallel.chunks, every, 2)
    layers += bool(model.layers % parallel.chunks)  # uneven stages stay so
    in_flight = parallel.pipeline if parallel.virtual_pipeline > 1 else 2
    small: dict[str, Any] = {
        **dict.fromkeys([*schema.PATH_LISTS, "data.binarized", "data.tokenizer"]),
        **dict.fromkeys([schema.BLEND, "data.end_of_document"]),
        **dict.fromkeys(["data.format", "data.source_key", "data.target_key"]),
        **dict.fromkeys([*schema.PATTERN_LISTS, "data.train_tokenizer"]),
        "model.vocab_size": None,
        "model.layers": layers,
        "model.encoder_layers": 2 if recipe.translates else 0,
        "model.dense_layers": min(model.dense_layers, 1),
        "model.kv_heads": model.kv_heads and parallel.tensor,
        "model.head_dim": model.head_dim and 16,
        "train.init_from": None,
        "model.from_checkpoint": False,
        "model.moe_every": every,
        "model.heads": 2 * parallel.tensor,
        "model.dim": 16 * tensor,
        "model.ffn_dim": 16 * tensor,
        "data.sequence_length": 32 * parallel.tensor * parallel.context,
        "train.micro_batch": min(recipe.train.micro_batch, 2),
        "train.micro_batches": min(recipe.train.micro_batches, in_flight * parallel.data_size),
        "model.mtp_layers": min(model.mtp_layers, 2),
    }
    if model.kv_lora_rank:
        small["model.kv_heads"] = None
        small["model.kv_lora_rank"] = 8 * parallel.tensor
        small["model.q_lora_rank"] = model.q_lora_rank and 8 * parallel.tensor
        small["model.qk_rope_head_dim"] = 4 * parallel.tensor
        small["model.v_head_dim"] = model.v_head_dim and 16
    if moe:
        enough = parallel.expert * math.ceil(2 * moe.top_k / parallel.expert)
        if moe.routing.groups == 1:
            small["moe.num_experts"] = min(moe.num_experts, max(enough, 2 * parallel.expert))
        small["moe.shared.hidden_dim"] = min(moe.shared.hidden_dim, 8 * tensor)
        small["moe.latent.dim"] = min(moe.latent.dim, 8 * tensor)
        small["moe.hidden_dim"] = 8 * tensor
    if counts := model.experts_per_layer:
        shape = replace(model, moe_every=every, dense_layers=small["model.dense_layers"])
        needed = sum(len(shape.moe_positions(n)) for n in (layers, small["model.encoder_layers"]))
        small["model.experts_per_layer"] = (counts * needed)[:needed]
    if sparse := recipe.attention:  # still several blocks, or the attention would be dense
        layout, parts = sparse.layout(0, causal=True), 2 * parallel.context * parallel.tensor
        small["data.sequence_length"] = math.lcm(6 * layout.block, parts)
        if sparse.mode == "window":
            small["attention.size"] = min(layout.size, 2 * layout.block)
        if sparse.mode == "topk":
            small["attention.num_blocks"] = min(layout.num_blocks, 4)
            small["attention.num_local_blocks"] = min(layout.num_local_blocks, 1)
            small["attention.num_global_blocks"] = min(layout.num_global_blocks, 1)
            small["attention.dense_steps"] = sparse.dense_steps and 1
        small |= dict.fromkeys(["attention.layers", "attention.max_seq_length"])
    if {*recipe.data.languages.names} - samples.DIGITS.keys():
        small[schema.PAIRS] = "de-en,fr-en"  # which suit any choice of tags
    if recipe.train.max_tokens:
        small["train.max_tokens"] = small.pop("train.micro_batch") * small["data.sequence_length"]
    before = schema.values_of(recipe)
    changes = {key: value for key, value in small.items() if value != before[key]}
    return with_values(recipe, changes), changes


def as_overrides(changes: dict[str, Any]) -> list[str]:
    """Return values by dotted key as the `key=value` words of a command line."""
    return [
        f"{key}={'null' if value is None else value if isinstance(value, str) else as_text(value)}"
        for key, value in changes.items()
    ]


def trial_overrides(recipe: Recipe) -> list[str]:
    """Return the overrides for a few small steps on one process, in the folder `OUT_shrunk`."""
    train = recipe.train
    changes = {
        "out": f"{recipe.out.rstrip('/')}_shrunk",
        "parallel": None,
        "train.device": "cpu" if train.device == "cpu" else "auto",
        "train.steps": min(train.steps, 20),
        "train.warmup_steps": min(train.warmup_steps, 2),
        **dict.fromkeys(["train.decay_steps"] if train.decay_steps else []),
        **dict.fromkeys(["train.wandb"] if train.wandb else []),
    }
    return as_overrides(changes | shrunken(with_values(recipe, changes))[1])
