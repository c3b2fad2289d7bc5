"""The flags and recipe keys that `moe-layers` prints for a Megatron checkpoint.

The core runs this file alone, so it imports neither Megatron nor the rest of the adapter.
"""

import re
import shlex
from typing import Any

from moe_layers.attention.settings import FLAGS as ATTENTION_FLAGS
from moe_layers.checkpoint.weights import Weights
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers.config import is_moe
from moe_layers.options import ConfigError, as_text, flatten

_STOCK = {field: name for name, field in megatron.STOCK_NAMES.items()}
_ONE_OR_MORE = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
# Fields, and their keys in a recipe's `model`.
_LATENT_SIZES = {
    "kv_lora_rank": "kv_lora_rank", "q_lora_rank": "q_lora_rank",
    "qk_pos_emb_head_dim": "qk_rope_head_dim", "v_head_dim": "v_head_dim",
}  # fmt: skip
_SIZES = {
    "num_layers": "layers", "hidden_size": "dim", "num_attention_heads": "heads",
    "qk_layernorm": "qk_norm", "layernorm_epsilon": "norm_epsilon", "vocab_size": "vocab_size",
} | _LATENT_SIZES  # fmt: skip
_SAID_BY_KEYS = (
    *_SIZES, "num_query_groups", "kv_channels", "qk_head_dim", "ffn_hidden_size", "swiglu",
    "normalization", "untie_embeddings_and_output_weights", "multi_latent_attention",
    "mtp_num_layers", "max_position_embeddings",
)  # fmt: skip
_ALWAYS_STATED = (
    "num_experts", "top_k", "hidden_dim", "activation", "routing.renormalize", "noise.jitter",
    "losses.balance",
)  # fmt: skip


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
    if field == "window_size":
        return [flag, ",".join(map(str, value))]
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
    return model_keys(weights) if _is_fresh_from_transformers(weights.settings) else []


def model_keys(weights: Weights) -> list[str]:
    """Translate any model into a recipe's keys.

    Args:
        weights: a Megatron model.

    Returns:
        The words `key=value` with which a recipe builds it. What no key can say is in `host_args`.
    """
    given, layers = weights.required_settings(), _layers_in_order(weights)
    megatron.refuse_unknown_yarn(given)
    defaults = megatron.architecture_fields(given)
    settings = defaults | _with_implied(weights)
    if settings["num_moe_experts"] and not layers:
        raise ConfigError(
            "the checkpoint has Megatron's own MoE layer, which records no options: give a "
            "recipe its keys yourself, with model.from_checkpoint=false"
        )
    keys = {"host": megatron.HOST} | _size_keys(settings)
    keys |= _moe_keys(settings, layers) if layers else {}
    for path, flag in ATTENTION_FLAGS.items():
        if flag in (recorded := given.get(megatron.ATTENTION_FLAGS, {})):
            keys[f"attention.{path}"] = recorded[flag]
    # A recipe's command has these values, and the defaults of the fields that no key gives.
    plain = {k: v for k, v in defaults.items() if k not in _SAID_BY_KEYS and "moe_" not in k}
    plain |= {"add_bias_linear": False, "attention_dropout": 0.0}
    plain["rotary_base"] = keys["model.rope_base"] or defaults["rotary_base"]
    plain["position_embedding_type"] = "rope" if keys["model.rope_base"] else "learned_absolute"
    if settings["multi_latent_attention"]:
        plain |= {"rope_type": "rope", "rotary_scaling_factor": 1, "mscale": 1, "mscale_all_dim": 0}
    if layers and _placement(settings) is None:
        plain["moe_layer_freq"] = 1
    differing = [name for name, value in plain.items() if settings.get(name, value) != value]
    more = [word for name in differing for word in _words(name, settings[name])]
    words = [f"{key}={'null' if one is None else as_text(one)}" for key, one in keys.items()]
    return words + ([f"host_args={shlex.join(more)}"] if more else [])


def _size_keys(settings: dict[str, Any]) -> dict[str, Any]:
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    rotates = settings["position_embedding_type"] != "learned_absolute"
    latent = settings["multi_latent_attention"]
    keys = {f"model.{key}": settings.get(field) for field, key in _SIZES.items()}
    return keys | {
        "model.kv_heads": settings["num_query_groups"] or heads,
        "model.head_dim": settings["qk_head_dim" if latent else "kv_channels"] or width // heads,
        "model.ffn_dim": settings["ffn_hidden_size"] or 4 * width,
        "model.activation": "swiglu" if settings["swiglu"] else "gelu",
        "model.norm": "rms" if settings["normalization"] == "RMSNorm" else "layer",
        "model.rope_base": int(settings["rotary_base"]) if rotates else None,
        "model.tie_embeddings": not settings["untie_embeddings_and_output_weights"],
        "model.mtp_layers": settings["mtp_num_layers"] or 0,
        "model.dropout": settings.get("hidden_dropout", 0),
        **({} if latent else {f"model.{key}": None for key in _LATENT_SIZES.values()}),
    }


def _placement(settings: dict[str, Any]) -> tuple[int, int] | None:
    """The `model.moe_every` and `model.dense_layers` that give these MoE layers, if any do."""
    layers = range(settings["num_layers"])
    routed = [at for at in layers if is_moe(settings, at)]
    for every in range(1, len(layers) + 1):
        for dense in (0, routed[0]):
            if routed == [at for at in layers[dense:] if (at + 1) % every == 0]:
                return every, dense
    return None


def _moe_keys(settings: dict[str, Any], layers: list[MoEConfig]) -> dict[str, Any]:
    plain, (every, dense) = flatten(MoEConfig(1, 1, 1, 1)), _placement(settings) or (1, 0)
    values = flatten(layers[0]) | {"routing.renormalize": layers[0].renormalizes}
    counts = tuple(layer.num_experts for layer in layers)
    return {
        "model.moe_every": every,
        "model.dense_layers": dense,
        "model.experts_per_layer": counts if len(set(counts)) > 1 else None,
        **{
            f"moe.{path}": value
            for path, value in values.items()
            if path in _ALWAYS_STATED or (value != plain[path] and path != "model_dim")
        },
    }
