"""transformers' `config.json` as Megatron's settings."""

from typing import Any

from moe_layers import presets
from moe_layers.checkpoint.weights import refuse_features
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers import rope, sparse
from moe_layers.convert.formats.transformers.families import ABSENT, FAMILIES, kind_of
from moe_layers.options import unflatten

# transformers' name -> Megatron's
RENAMED = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "attention_dropout": "attention_dropout",
    "rms_norm_eps": "layernorm_epsilon",
    "partial_rotary_factor": "rotary_percent",
    "use_qk_norm": "qk_layernorm",
    "qk_norm_across_heads": "qk_layernorm_across_heads",
    "qkv_bias": "add_qkv_bias",
}
OF_LATENT_ATTENTION = {
    "kv_lora_rank": "kv_lora_rank",
    "q_lora_rank": "q_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}
LLAMA_LIKE = {"normalization": "RMSNorm", "swiglu": True}
SLIDING, FULL = "sliding_attention", "full_attention"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LATENT_NORM_EPSILON = 1e-6  # whatever the config says; Megatron has one for all norms


def options_in(config: dict[str, Any]) -> dict[str, Any]:
    """Read a config of version 4 or 5 as transformers does.

    Args:
        config: a `config.json`.

    Returns:
        The keys that every family has, and those of `ABSENT`.
    """
    kind = kind_of(config)
    family = FAMILIES[kind]
    own = {family.names.get(key, key): config.get(key, one) for key, one in family.defaults.items()}
    values = ABSENT | own | dict(family.fixed)
    if family.preset:  # transformers takes a second name for the count
        alias = "num_experts" if "num_local_experts" in family.defaults else "num_local_experts"
        values["num_experts"] = config.get(alias, values["num_experts"])
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if scaling and config.get(_ORIGINAL_LENGTH):  # it overrides the scaling's own
        scaling = scaling | {_ORIGINAL_LENGTH: config[_ORIGINAL_LENGTH]}
    if "partial_rotary_factor" not in family.defaults:
        refuse_features(config | scaling, {"partial_rotary_factor": 1.0}, kind)
    heads = values["num_attention_heads"]
    head = values["qk_nope_head_dim"] or values["head_dim"] or values["hidden_size"] // heads
    return values | {
        "head_dim": head,
        "num_key_value_heads": values["num_key_value_heads"] or heads,
        "moe_intermediate_size": values["moe_intermediate_size"] or values["intermediate_size"],
        "hidden_act": "silu" if values["hidden_act"] == "swish" else values["hidden_act"],
        **{key: scaling.get(key) or values[key] for key in ("rope_theta", "partial_rotary_factor")},
        "rope_scaling": scaling,
        "quantization_config": config.get("quantization_config"),
    }


def to_megatron(config: dict[str, Any]) -> tuple[dict[str, Any], MoEConfig | None]:
    """Translate a config, or refuse a feature that Megatron's model lacks.

    Args:
        config: a `config.json`.

    Returns:
        Megatron's settings, and the config of the MoE layers if there are any.
    """
    values, preset = options_in(config), FAMILIES[kind_of(config)].preset
    plain = {"hidden_act": "silu", "quantization_config": None, "clip_qkv": None}
    refuse_features(values, plain, "the Megatron model")
    if preset:  # Megatron would give the experts and the router biases too
        refuse_features(values, {"attention_bias": None}, "Megatron's model with experts")
    base, latent = values["rope_theta"], bool(values["kv_lora_rank"])
    settings = {ours: values[theirs] for theirs, ours in RENAMED.items()} | {
        **LLAMA_LIKE,
        "position_embedding_type": "rope",
        "add_bias_linear": bool(values["attention_bias"] or values["mlp_bias"]),
        "padded_vocab_size": values["vocab_size"],
        "hidden_dropout": 0.0,
        "rotary_base": int(base) if base == int(base) else base,
        "untie_embeddings_and_output_weights": not values["tie_word_embeddings"],
        **rope.to_megatron(values["rope_scaling"], values["max_position_embeddings"], latent),
        **(_latent_attention(values) if latent else {}),
        **_window(values),
        **sparse.settings_of(config),
    }
    if megatron.ATTENTION_FLAGS in settings and "window_size" in settings:
        refuse_features(values, {"sliding_window": None}, f"a Megatron model with {sparse.KEY}")
    pattern = [
        int(
            (layer + 1) % values["decoder_sparse_step"] == 0
            and layer >= (values["first_k_dense_replace"] or 0)
            and layer not in (values["mlp_only_layers"] or ())
        )
        for layer in range(values["num_hidden_layers"])
    ]
    if not (preset and any(pattern)):
        return settings, None
    moe = _moe(values, preset, sum(pattern))
    return settings | megatron.moe_settings(moe, pattern), moe


def _latent_attention(values: dict[str, Any]) -> dict[str, Any]:
    fixed = {
        "rope_interleave": True,
        "rms_norm_eps": _LATENT_NORM_EPSILON,
        "num_key_value_heads": values["num_attention_heads"],
    }
    given = values | {"rope_interleave": bool(values["rope_interleave"])}
    refuse_features(given, fixed, "a latent attention that Megatron and transformers agree on")
    sizes = {ours: values[theirs] for theirs, ours in OF_LATENT_ATTENTION.items()}
    return sizes | {"multi_latent_attention": True}


def _window(values: dict[str, Any]) -> dict[str, Any]:
    size, turn = (
        values["use_sliding_window"] and values["sliding_window"],
        values["max_window_layers"],
    )
    layers = range(values["num_hidden_layers"])
    if kinds := values["layer_types"]:
        for kind in set(kinds) - {SLIDING}:
            refuse_features({"layer_types": kind}, {"layer_types": FULL}, "the Megatron model")
        windowed = [kind == SLIDING for kind in kinds]
    elif values["alternate_windows"]:
        windowed = [layer % 2 == 0 and layer < turn for layer in layers]
    else:
        windowed = [layer >= turn for layer in layers]
    if not (size and size < values["max_position_embeddings"] and any(windowed)):
        return {}
    by_layer = {} if all(windowed) else {"window_attn_skip_freq": [*map(int, windowed)]}
    return {"window_size": [size - 1, 0]} | by_layer


def _moe(values: dict[str, Any], preset: str, layers: int) -> MoEConfig:
    top_k, width = values["num_experts_per_tok"], values["moe_intermediate_size"]
    shared = values["shared_expert_intermediate_size"] or width * (values["n_shared_experts"] or 0)
    balance = values["router_aux_loss_coef"] * balance_per_coefficient(top_k, layers)
    options = {
        "model_dim": values["hidden_size"],
        "hidden_dim": width,
        "num_experts": values["num_experts"],
        "top_k": top_k,
        "routing.score": values["score"],
        "routing.renormalize": bool(values["norm_topk_prob"]),
        "routing.scale": float(values["routed_scaling_factor"]),
        "routing.groups": values["n_group"] or 1,
        "routing.top_groups": values["topk_group"] or 1,
        "noise.jitter": values["router_jitter_noise"],
        "losses.balance": rounded(balance),
        "losses.sequence": 0.0,
        "shared.hidden_dim": shared,
        "shared.gate": "sigmoid" if shared and values["shared_gate"] else "none",
    }
    return unflatten(MoEConfig, presets.fill(preset, options))


def balance_per_coefficient(top_k: int, moe_layers: int) -> float:
    """Relate transformers' `router_aux_loss_coef` to Megatron's weight.

    transformers has one loss for all layers, which is k at an even load. Megatron adds up a loss
    for each layer, which is 1 there.

    Args:
        top_k: the experts that a token chooses.
        moe_layers: the number of MoE layers.

    Returns:
        Megatron's weight for a coefficient of 1.
    """
    return top_k / max(moe_layers, 1)


def rounded(weight: float) -> float:
    """Remove the noise of binary fractions from a `weight`: it would show in flags and configs."""
    return float(f"{weight:.12g}")


def is_moe(settings: dict[str, Any], layer: int) -> bool:
    """Read Megatron's `moe_layer_freq`.

    Args:
        settings: the model's.
        layer: an index from 0.

    Returns:
        Whether that layer has experts.
    """
    if not settings.get("num_moe_experts"):
        return False
    every = settings["moe_layer_freq"]
    return bool(every[layer]) if isinstance(every, list) else layer % every == 0
