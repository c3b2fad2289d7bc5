"""Our sparse attention in a transformers model, as `moe_transformers` loads it."""

import re
from collections.abc import Mapping
from typing import Any

from moe_layers.attention.settings import FLAGS, OPTIONS, AttentionSettings
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import TensorPool, Weights, refuse_features
from moe_layers.convert.formats import megatron
from moe_layers.options import ConfigError, as_text, suggest

KEY = "moe_layers_attention"
# With this, transformers refuses the model without our adapter, and does not run it dense.
IMPLEMENTATION = {"attn_implementation": "moe_layers"}
_THEIRS = re.compile(r"model\.layers\.(\d+)\.self_attn\.(?:sparse\.layout(\w*)|(indexer\.\w+))")


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Translate a config's sparse attention.

    Args:
        config: a `config.json`.

    Returns:
        The setting in which Megatron's checkpoints record it; none for dense attention.
    """
    if not (given := config.get(KEY)):
        return {}
    for name in given.keys() - OPTIONS.keys():
        raise ConfigError(f"{KEY} has no option {name}: {suggest(name, OPTIONS)}")
    values = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in given.items()
        if value is not None and OPTIONS[name].rule.affects != "speed"
    }
    AttentionSettings(**values)
    return {megatron.ATTENTION_FLAGS: {FLAGS[name]: as_text(one) for name, one in values.items()}}


def config_of(weights: Weights) -> dict[str, Any]:
    """Describe a Megatron model's sparse attention.

    Args:
        weights: the model.

    Returns:
        The keys for its `config.json`; none for dense attention.
    """
    if not (found := [*filter(None, map(megatron.LAYOUT.search, weights.tensors))]):
        return {}
    if not (flags := weights.settings.get(megatron.ATTENTION_FLAGS)):
        raise ConfigError(
            "the checkpoint does not record its --sparse-attention flags: resume it for a step "
            "with `python -m moe_megatron.pretrain`, and convert that one"
        )
    refuse_features(weights.settings, {"window_size": None}, "an export with --sparse-attention")
    given = {name: flags[flag] for name, flag in FLAGS.items() if flag in flags}
    if all(one[2] for one in found):  # no grid is stored, so any length of the model's will do
        given.pop("max_seq_length", None)
    values = {name: OPTIONS[name].parse(text, name) for name, text in given.items()}
    return {KEY: values} | IMPLEMENTATION


def take_from_transformers(pool: TensorPool) -> dict[str, LazyTensor]:
    """Take the layouts and indexers out of a transformers model's tensors.

    Args:
        pool: those tensors.

    Returns:
        They, by Megatron's keys.
    """
    tensors = {}
    for found in filter(None, map(_THEIRS.fullmatch, list(pool.left))):
        rest = f".{found[3]}" if found[3] else found[2]
        tensors[megatron.layout_key(int(found[1]), rest, stacks=False)] = pool.take(found[0])
    return tensors


def for_transformers(saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Select the layouts and indexers among a Megatron model's tensors.

    Args:
        saved: those tensors.

    Returns:
        They, by transformers' keys.
    """
    tensors = {}
    for key, tensor in saved.items():
        if found := megatron.LAYOUT.search(key):
            name = found[2][1:] if found[2].startswith(".") else f"sparse.layout{found[2]}"
            tensors[f"model.layers.{found[1]}.self_attn.{name}"] = tensor
    return tensors
