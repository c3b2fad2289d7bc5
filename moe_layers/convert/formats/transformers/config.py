"""transformers' `config.json` as Megatron's settings, and back."""

from typing import Any, NamedTuple

import torch

from moe_layers.checkpoint.weights import Weights, refuse_features
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.options import ConfigError, flatten, options_of


class Family(NamedTuple):
    """An architecture of transformers."""

    architecture: str
    preset: str
    block: str
    matrices: tuple[str, str, str]  # gate, up, down
    experts: str  # these two are keys of its config
    width: str
    defaults: dict[str, Any]  # what transformers takes for a key that a config omits


_COMMON = {
    "num_attention_heads": 32, "head_dim": None, "hidden_act": "silu", "attention_dropout": 0.0,
    "router_aux_loss_coef": 0.001, "tie_word_embeddings": False,
}  # fmt: skip
_MIXTRAL = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "rope_theta": 1e6, "sliding_window": None, "num_experts_per_tok": 2, "num_local_experts": 8,
    "router_jitter_noise": 0.0,
}  # fmt: skip
_QWEN3 = {
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "sliding_window": 4096, "num_experts_per_tok": 8, "num_experts": 128,
    "use_sliding_window": False, "attention_bias": False, "moe_intermediate_size": 768,
    "norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
DENSE_MATRICES = ("gate_proj", "up_proj", "down_proj")
FAMILIES = {
    "mixtral": Family(
        "MixtralForCausalLM", "mixtral", "block_sparse_moe", ("w1", "w3", "w2"),
        "num_local_experts", "intermediate_size", _COMMON | _MIXTRAL,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", "qwen3", "mlp", DENSE_MATRICES,
        "num_experts", "moe_intermediate_size", _COMMON | _QWEN3,
    ),
}  # fmt: skip
_EXPERT_COUNTS = ("num_experts", "num_local_experts")  # each family takes both names
# transformers' name -> Megatron's
_RENAMED = {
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
}
_LLAMA_LIKE = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "swiglu": True,
    "add_bias_linear": False,
}
_ONLY_IN_MEGATRON = """
    add_qkv_bias rotary_interleaved use_rope_scaling rotary_seq_len_interpolation_factor
    window_size softmax_scale qk_l2_norm no_rope_freq multi_latent_attention attention_output_gate
    apply_residual_connection_post_layernorm layernorm_zero_centered_gamma glu_linear_offset
    activation_func_clamp_value moe_router_group_topk moe_expert_capacity_factor
    moe_apply_probs_on_input moe_router_enable_expert_bias moe_shared_expert_intermediate_size
    moe_latent_size quick_geglu moe_router_force_load_balancing moe_router_force_biased
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
    """


def kind_of(config: dict[str, Any]) -> str:
    """Find a model's family, or refuse it.

    Args:
        config: its `config.json`.

    Returns:
        A key of `FAMILIES`.
    """
    classes = config.get("architectures") or ()
    by_class = (kind for kind, family in FAMILIES.items() if family.architecture in classes)
    kind = config.get("model_type") or next(by_class, None)
    if kind not in FAMILIES:
        raise ConfigError(f"model_type={kind!r} cannot be converted: use {' or '.join(FAMILIES)}")
    return str(kind)


def _as_transformers_reads(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that this family heeds, from a config of version 4 or 5, with their defaults."""
    family = FAMILIES[kind_of(config)]
    values = {name: config.get(name, default) for name, default in family.defaults.items()}
    (alias,) = set(_EXPERT_COUNTS) - {family.experts}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    heads, window = values["num_attention_heads"], values["sliding_window"]
    limits = values.get("use_sliding_window", True) and window
    return values | {
        family.experts: config.get(alias, values[family.experts]),
        "head_dim": values["head_dim"] or values["hidden_size"] // heads,
        "num_key_value_heads": values["num_key_value_heads"] or heads,
        "hidden_act": "silu" if values["hidden_act"] == "swish" else values["hidden_act"],
        "rope_theta": rope.get("rope_theta") or values["rope_theta"],
        "rope_type": rope.get("rope_type", rope.get("type")),
        "sliding_window": window if limits and window < values["max_position_embeddings"] else None,
        "quantization_config": config.get("quantization_config"),
    }


def _balance_per_coefficient(top_k: int, moe_layers: int) -> float:
    """transformers has one loss for all layers, which is k at an even load.

    Megatron adds up a loss for each layer, which is 1 there.
    """
    return top_k / max(moe_layers, 1)


def to_megatron(config: dict[str, Any]) -> tuple[dict[str, Any], MoEConfig]:
    """Translate a config, or refuse a feature that Megatron's model lacks.

    Args:
        config: a `config.json`.

    Returns:
        Megatron's settings, and the config of the MoE layers.
    """
    kind, values = kind_of(config), _as_transformers_reads(config)
    family, top_k = FAMILIES[kind], values["num_experts_per_tok"]
    plain = dict.fromkeys(["sliding_window", "attention_bias", "quantization_config"])
    refuse_features(
        values, plain | {"hidden_act": "silu", "rope_type": "default"}, "the Megatron model"
    )
    step, dense = values.get("decoder_sparse_step", 1), values.get("mlp_only_layers") or ()
    layers = range(values["num_hidden_layers"])
    pattern = [int((layer + 1) % step == 0 and layer not in dense) for layer in layers]
    balance = values["router_aux_loss_coef"] * _balance_per_coefficient(top_k, sum(pattern))
    moe = MoEConfig.from_preset(
        family.preset, values["hidden_size"], values[family.width], values[family.experts],
        top_k=top_k,
        routing={"renormalize": bool(values.get("norm_topk_prob", True))},
        noise={"jitter": values.get("router_jitter_noise")},
        losses={"balance": _rounded(balance)},
    )  # fmt: skip
    base = values["rope_theta"]
    settings = {ours: values[theirs] for theirs, ours in _RENAMED.items()} | _LLAMA_LIKE
    return settings | {
        **megatron.moe_settings(moe, pattern),
        "padded_vocab_size": values["vocab_size"],
        "hidden_dropout": 0.0,
        "rotary_base": int(base) if base == int(base) else base,
        "qk_layernorm": kind == "qwen3_moe",
        "untie_embeddings_and_output_weights": not values["tie_word_embeddings"],
    }, moe


def _rounded(weight: float) -> float:
    """Without the noise of binary fractions, which would show in flags and configs."""
    return float(f"{weight:.12g}")


def is_moe(settings: dict[str, Any], layer: int) -> bool:
    """Read Megatron's `moe_layer_freq`.

    Args:
        settings: the model's.
        layer: an index from 0.

    Returns:
        Whether that layer has experts.
    """
    every = settings["moe_layer_freq"]
    return bool(every[layer]) if isinstance(every, list) else layer % every == 0


def complete_settings(weights: Weights) -> dict[str, Any]:
    """Describe a Megatron model in full, or refuse a feature that transformers' models lack.

    Args:
        weights: the model.

    Returns:
        Its settings with their defaults, and with the routing that its stamps give.
    """
    given = weights.required_settings()
    heads, width = given["num_attention_heads"], given["hidden_size"]
    settings = megatron.ARCHITECTURE | {
        "num_query_groups": heads,
        "kv_channels": width // heads,
        "ffn_hidden_size": 4 * width,
        "max_position_embeddings": given.get("seq_length"),
        "attention_dropout": megatron.TRAINING["attention_dropout"],
        **given,
    }
    plain = _LLAMA_LIKE | dict.fromkeys(_ONLY_IN_MEGATRON.split())
    plain |= {"rotary_percent": 1.0, "softmax_type": "vanilla"}
    plain |= {"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1.0}
    refuse_features(settings, plain, "transformers' model")
    if "sinkhorn" in str(settings.get("moe_router_load_balancing_type")):
        raise ConfigError("moe_router_load_balancing_type='sinkhorn' cannot be converted")
    if not settings["num_moe_experts"]:
        raise ConfigError("the model has no experts: only Mixtral and Qwen3-MoE can be written")
    settings["moe_ffn_hidden_size"] = settings["moe_ffn_hidden_size"] or settings["ffn_hidden_size"]
    defaults = flatten(MoEConfig(1, 1, 1, 1))
    fixed = {
        path: defaults[path]
        for path, option in options_of(MoEConfig).items()
        if option.rule.affects == "model" and path not in megatron.MEGATRONS_OWN
    }
    for config in weights.layers.values():
        refuse_features(flatten(config), fixed, "transformers' model")
        settings |= megatron.layer_settings(config) | {"moe_router_load_balancing_type": "aux_loss"}
    return settings


def _described(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that say which function a model computes."""
    kind = "qwen3_moe" if settings["qk_layernorm"] else "mixtral"
    family, layers = FAMILIES[kind], range(settings["num_layers"])
    config = {theirs: settings[ours] for theirs, ours in _RENAMED.items()} | {
        "architectures": [family.architecture],
        "model_type": kind,
        "hidden_act": "silu",
        "rope_theta": float(settings["rotary_base"]),
        "sliding_window": None,
        "tie_word_embeddings": not settings["untie_embeddings_and_output_weights"],
        "num_experts_per_tok": settings["moe_router_topk"],
        family.experts: settings["num_moe_experts"],
        family.width: settings["moe_ffn_hidden_size"],
    }
    dense = [layer for layer in layers if not is_moe(settings, layer)]
    if kind == "qwen3_moe":
        renormalizes = not settings["moe_router_pre_softmax"]
        return config | {"norm_topk_prob": renormalizes, "mlp_only_layers": dense}
    lacking = {"moe_router_pre_softmax": False, "moe_layer_freq": 1}
    used = settings if dense else settings | {"moe_layer_freq": 1}
    refuse_features(used, lacking, "Mixtral (Qwen3-MoE needs qk_layernorm)")
    return config


def from_megatron(settings: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Make a model's `config.json`.

    A model that came from transformers gets its source's, but for what training has changed.

    Args:
        settings: what `complete_settings` returned.
        dtype: that of the weights.

    Returns:
        The config.
    """
    config, source = _described(settings), settings.get(megatron.SOURCE_CONFIG, {})
    named = {key: config[key] for key in ("architectures", "model_type")}
    named["dtype"] = str(dtype).removeprefix("torch.")
    if not source.keys() & {"architectures", "model_type"}:  # version 0.1 kept a few keys alone
        return config | _balance_coefficient(settings) | source | named
    before = _described(to_megatron(source)[0])
    # Training on short sequences does not take the long ones away, and dropout is the run's own.
    config["max_position_embeddings"] = max(
        one["max_position_embeddings"] for one in (config, before)
    )
    del config["attention_dropout"]
    changed = {key: value for key, value in config.items() if value != before.get(key)}
    if "max_position_embeddings" in changed:
        changed["sliding_window"] = None
    if "rope_theta" in changed:
        rope = {"rope_type": "default", "rope_theta": changed["rope_theta"]}
        changed |= {"rope_parameters": rope, "rope_scaling": None}
    if "torch_dtype" in source:
        changed["torch_dtype"] = named["dtype"]
    # These two name files that are not written.
    kept = {k: v for k, v in source.items() if k not in ("transformers_weights", "auto_map")}
    return kept | changed | named


def _balance_coefficient(settings: dict[str, Any]) -> dict[str, float]:
    weight = settings.get("moe_aux_loss_coeff", 0.0)
    kinds = settings.get("moe_router_load_balancing_type", "aux_loss")
    weights = dict(zip(_listed(kinds), _listed(weight), strict=False))
    layers = sum(is_moe(settings, layer) for layer in range(settings["num_layers"]))
    factor = _balance_per_coefficient(settings["moe_router_topk"], layers)
    return {"router_aux_loss_coef": _rounded(weights.get("aux_loss", 0.0) / factor)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
