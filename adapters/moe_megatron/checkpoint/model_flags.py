"""The flags and recipe keys that `moe-layers` prints for a Megatron checkpoint.

The core runs this file alone, so it imports neither Megatron nor the rest of the adapter.
"""

import re
import shlex
from typing import Any

from moe_layers.checkpoint.weights import Weights
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.options import as_text, flatten

_STOCK = {field: name for name, field in megatron.STOCK_NAMES.items()}
_ONE_OR_MORE = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")


def model_flags(weights: Weights) -> list[str]:
    """Translate a checkpoint's settings into flags.

    Args:
        weights: a Megatron model.

    Returns:
        The words with which either pretrain script builds it, and finds the same loss; none if it
        has no settings.
    """
    if not weights.settings:
        return []
    settings, layers = _with_implied(weights), _layers_in_order(weights)
    attention = settings.get(megatron.ATTENTION_FLAGS, {})
    words = ["--spec", "moe_megatron", "layer_spec"] if layers or attention else []
    architecture = megatron.architecture_fields(settings)
    defaults = architecture | {"padded_vocab_size": None} | megatron.TRAINING
    for field, default in defaults.items():
        if (value := settings.get(field, default)) != default:
            words += _words(field, value)
    if layers:
        words += _our_flags(settings, layers)
    return words + [word for pair in attention.items() for word in pair]


def _layers_in_order(weights: Weights) -> list[MoEConfig]:
    """Of the decoder. Those of multi-token prediction follow from its last."""
    layers = {key: one for key, one in weights.layers.items() if not key.startswith("mtp.")}
    return [layers[key] for key in sorted(layers, key=lambda key: (len(key), key))]


def _is_fresh_from_transformers(settings: dict[str, Any]) -> bool:
    return megatron.SOURCE_CONFIG in settings and "seq_length" not in settings


def _with_implied(weights: Weights) -> dict[str, Any]:
    """The settings hold only what was typed. The stamps also show what a preset gave."""
    settings = dict(weights.settings)
    settings.setdefault("max_position_embeddings", settings.get("seq_length"))
    if _is_fresh_from_transformers(settings):  # version 0.1 did not record these
        settings = {"hidden_dropout": 0.0, "attention_dropout": 0.0} | settings
    table = weights.tensors.get(megatron.EMBEDDING)
    if table and table.shape[0] != settings.get("vocab_size"):
        settings.setdefault("padded_vocab_size", table.shape[0])
    for config in _layers_in_order(weights)[:1]:
        settings |= megatron.layer_settings(config) | _balance_losses(config)
    return settings


def _balance_losses(config: MoEConfig) -> dict[str, Any]:
    losses = config.losses
    kinds = {
        "aux_loss": losses.balance,
        "seq_aux_loss": losses.sequence,
        "global_aux_loss": losses.global_batch,
    }
    used = {kind: weight for kind, weight in kinds.items() if weight} or {"aux_loss": 0.0}
    values = ([*used], [*used.values()]) if len(used) > 1 else next(iter(used.items()))
    return dict(zip(_ONE_OR_MORE, values, strict=True))


def _words(field: str, value: Any) -> list[str]:
    flag = "--" + _STOCK.get(field, field).replace("_", "-")
    if isinstance(value, bool):
        return [flag if value else "--disable-bias-linear"]
    values = value if field in _ONE_OR_MORE and isinstance(value, list) else [value]
    grouped = ["--group-query-attention"] if field == "num_query_groups" else []
    return [*grouped, flag, *(str(one).replace(" ", "") for one in values)]


def _our_flags(settings: dict[str, Any], layers: list[MoEConfig]) -> list[str]:
    biased = settings.get("add_bias_linear", True)
    implied = flatten(MoEConfig(1, 1, 1, 1, activation=megatron.activation_of(settings)))
    implied |= {"bias": biased, "routing.bias": biased}
    implied |= megatron.glu_of(settings, layers[0].activation)
    given = (*megatron.MEGATRONS_OWN, "losses.sequence", "losses.global_batch", "noise.jitter")
    words = []
    for path, value in flatten(layers[0]).items():
        if path not in given and value != implied[path]:
            words += ["--moe-" + re.sub("[._]", "-", path), as_text(value)]
    if len(set(counts := tuple(layer.num_experts for layer in layers))) > 1:
        words += ["--moe-experts-per-layer", as_text(counts)]
    return words


def recipe_keys(weights: Weights) -> list[str]:
    """Translate a model that was just converted from transformers into a recipe's keys.

    Args:
        weights: a Megatron model.

    Returns:
        The words `key=value` with which a recipe builds it, and finds the same loss; none for a
        model from elsewhere.
    """
    settings, layers = weights.settings, _layers_in_order(weights)
    if not (_is_fresh_from_transformers(settings) and layers):
        return []
    moe, base = layers[0], settings["rotary_base"]
    keys = {
        "host": megatron.HOST,
        "model.layers": settings["num_layers"],
        "model.dim": settings["hidden_size"],
        "model.heads": settings["num_attention_heads"],
        "model.kv_heads": settings["num_query_groups"],
        "model.head_dim": settings["kv_channels"],
        "model.qk_norm": settings["qk_layernorm"],
        "model.ffn_dim": settings["ffn_hidden_size"],
        "model.activation": "swiglu",
        "model.norm": "rms",
        "model.norm_epsilon": settings["layernorm_epsilon"],
        "model.rope_base": int(base),
        "model.vocab_size": settings["vocab_size"],
        "model.tie_embeddings": not settings["untie_embeddings_and_output_weights"],
        "model.moe_every": 1,
        "model.dropout": 0,
        "moe.num_experts": moe.num_experts,
        "moe.top_k": moe.top_k,
        "moe.hidden_dim": moe.hidden_dim,
        "moe.activation": moe.activation,
        "moe.routing.renormalize": moe.renormalizes,
        "moe.noise.jitter": moe.noise.jitter,
        "moe.losses.balance": moe.losses.balance,
    }
    # What the keys cannot say in general.
    plain = {"moe_layer_freq": 1, "attention_dropout": 0, "rotary_base": int(base)}
    differing = [name for name, value in plain.items() if settings.get(name, value) != value]
    more = [word for name in differing for word in _words(name, settings[name])]
    words = [f"{key}={as_text(value)}" for key, value in keys.items()]
    return words + ([f"host_args={shlex.join(more)}"] if more else [])
