"""Find the architecture that can hold a Megatron model, and make its `config.json`.

A family is given those of the model's options that it has. It fits if reading that config gives
the same model again.
"""

from typing import Any

import torch

from moe_layers.checkpoint.weights import Weights, refuse_features
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers import config as configs
from moe_layers.convert.formats.transformers import rope, sparse
from moe_layers.convert.formats.transformers.families import FAMILIES, TOKEN_IDS, kind_of
from moe_layers.options import ConfigError, flatten, options_of, unflatten

_ONLY_IN_MEGATRON = """
    rotary_interleaved softmax_scale qk_l2_norm no_rope_freq attention_output_gate
    apply_residual_connection_post_layernorm layernorm_zero_centered_gamma glu_linear_offset
    activation_func_clamp_value moe_expert_capacity_factor moe_apply_probs_on_input
    moe_latent_size quick_geglu moe_router_force_load_balancing moe_router_force_biased
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear attn_logit_softcapping
    """
_OF_SOME_FAMILY = (
    *megatron.MEGATRONS_OWN, "routing.score", "routing.scale", "routing.groups",
    "routing.top_groups", "routing.group_rank_by", "routing.balancing_bias", "shared.hidden_dim",
    "shared.gate",
)  # fmt: skip
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")
_OF_ANY_FAMILY = ("initializer_range", "use_cache")


def complete_settings(weights: Weights) -> tuple[dict[str, Any], MoEConfig | None]:
    """Describe a Megatron model in full, or refuse a feature that all of transformers' lack.

    Args:
        weights: the model.

    Returns:
        Its settings with their defaults, and the config of its MoE layers if it has any.
    """
    megatron.refuse_unknown_yarn(weights.settings)
    settings = _with_defaults(weights.required_settings())
    plain = configs.LLAMA_LIKE | dict.fromkeys(_ONLY_IN_MEGATRON.split())
    plain |= {"softmax_type": "vanilla"}
    if settings["position_embedding_type"] != "yarn":
        plain |= {"position_embedding_type": "rope"}
    refuse_features(settings, plain, "transformers' model")
    if "sinkhorn" in str(settings.get("moe_router_load_balancing_type")):
        raise ConfigError("moe_router_load_balancing_type='sinkhorn' cannot be converted")
    if (window := settings["window_size"]) and window[1] != 0:
        raise ConfigError(f"window_size={window!r} cannot be converted: it looks ahead")
    if _has_source(settings):  # training on short sequences does not take the long ones away
        before = configs.options_in(settings[megatron.SOURCE_CONFIG])["max_position_embeddings"]
        settings["max_position_embeddings"] = max(settings["max_position_embeddings"], before)
    layers = [one for key, one in weights.layers.items() if key.startswith(megatron.LAYERS)]
    if not layers:
        return settings, _megatrons_own_layer(settings) if settings["num_moe_experts"] else None
    plain = {k: v for k, v in _routing(MoEConfig(1, 1, 1, 1)).items() if k not in _OF_SOME_FAMILY}
    for layer in layers:
        refuse_features(_routing(layer), plain, "transformers' model")
        refuse_features(_routing(layer), _routing(layers[0]), "transformers' model, in all layers,")
    settings |= megatron.layer_settings(layers[0]) | {"moe_router_load_balancing_type": "aux_loss"}
    return settings, layers[0]


def _has_source(settings: dict[str, Any]) -> bool:
    """Version 0.1 kept a few of its keys alone."""
    return bool(settings.get(megatron.SOURCE_CONFIG, {}).keys() & {"architectures", "model_type"})


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    heads, width = given["num_attention_heads"], given["hidden_size"]
    return megatron.architecture_fields(given) | {
        "num_query_groups": heads,
        "kv_channels": width // heads,
        "ffn_hidden_size": 4 * width,
        "max_position_embeddings": given.get("seq_length"),
        "attention_dropout": megatron.TRAINING["attention_dropout"],
        **given,
    }


def _megatrons_own_layer(settings: dict[str, Any]) -> MoEConfig:
    score, top_k = settings["moe_router_score_function"], settings["moe_router_topk"]
    before, top_groups = settings["moe_router_pre_softmax"], settings["moe_router_group_topk"]
    options = {
        "model_dim": settings["hidden_size"],
        "hidden_dim": settings["moe_ffn_hidden_size"] or settings["ffn_hidden_size"],
        "num_experts": settings["num_moe_experts"],
        "top_k": top_k,
        "bias": settings["add_bias_linear"],
        "routing.score": score,
        "routing.renormalize": not before if score == "softmax" else top_k > 1,
        "routing.scale": settings["moe_router_topk_scaling_factor"] or 1.0,
        "routing.balancing_bias": settings["moe_router_enable_expert_bias"],
        "shared.hidden_dim": settings["moe_shared_expert_intermediate_size"] or 0,
        "shared.gate": "sigmoid" if settings["moe_shared_expert_gate"] else "none",
    }
    if top_groups:
        options["routing.groups"] = settings["moe_router_num_groups"]
        options["routing.top_groups"] = top_groups
    return unflatten(MoEConfig, options)


def _routing(moe: MoEConfig) -> dict[str, Any]:
    """The options that say what a layer computes, in one form for each function."""
    values, routing = flatten(moe), moe.routing
    paths = [path for path, one in options_of(MoEConfig).items() if one.rule.affects == "model"]
    rank_by = routing.group_rank_by or max(moe.top_k // routing.top_groups, 1)
    found = {path: values[path] for path in paths} | {
        "routing.renormalize": moe.renormalizes,
        "routing.group_rank_by": rank_by,
        # An architecture with sigmoid scores has this bias, and zeros stand for none.
        "routing.balancing_bias": routing.balancing_bias or routing.score == "sigmoid",
    }
    if routing.groups == routing.top_groups:
        found |= {"routing.groups": 1, "routing.top_groups": 1, "routing.group_rank_by": None}
    return found


def _windowed(settings: dict[str, Any]) -> list[bool]:
    """For each layer, whether a window hides anything from it."""
    window, skipped = settings["window_size"], settings["window_attn_skip_freq"]
    layers = range(settings["num_layers"])
    if not (window and 0 <= window[0] < settings["max_position_embeddings"] - 1):
        return [False for _ in layers]
    if isinstance(skipped, list):
        return [bool(one) for one in skipped]
    return [not skipped or (layer + 1) % skipped != 0 for layer in layers]


def _function(settings: dict[str, Any], moe: MoEConfig | None) -> dict[str, Any]:
    """All that decides a model's logits and that differs among the families, by our names."""
    pattern = [int(configs.is_moe(settings, layer)) for layer in range(settings["num_layers"])]
    found = {name: settings[name] for name in configs.RENAMED.values()}
    if settings["multi_latent_attention"]:
        found |= {name: settings[name] for name in configs.OF_LATENT_ATTENTION.values()}
        found["kv_channels"] = None
    return {
        "multi_latent_attention": settings["multi_latent_attention"],
        **(_routing(moe) if moe else {"num_experts": None}),
        **found,
        "add_bias_linear": settings["add_bias_linear"],
        "add_qkv_bias": settings["add_qkv_bias"] or settings["add_bias_linear"],
        "ffn_hidden_size": None if all(pattern) else settings["ffn_hidden_size"],
        "window_size": settings["window_size"][0] if any(_windowed(settings)) else None,
        "window_attn_skip_freq": [*map(int, _windowed(settings))],
        "moe_layer_freq": pattern,
    }


def _options(settings: dict[str, Any], moe: MoEConfig | None) -> dict[str, Any]:
    """The reverse of `config.to_megatron`, under the names of `families.ABSENT`."""
    windowed, biased = _windowed(settings), settings["add_bias_linear"]
    options = {theirs: settings[ours] for theirs, ours in configs.RENAMED.items()} | {
        "hidden_act": "silu",
        "rope_theta": float(settings["rotary_base"]),
        "tie_word_embeddings": not settings["untie_embeddings_and_output_weights"],
        "attention_bias": biased,
        "mlp_bias": biased,
        "sliding_window": settings["window_size"][0] + 1 if any(windowed) else None,
        "use_sliding_window": any(windowed),
        "layer_types": [configs.SLIDING if one else configs.FULL for one in windowed],
    }
    if settings["multi_latent_attention"]:
        options |= {theirs: settings[ours] for theirs, ours in configs.OF_LATENT_ATTENTION.items()}
        del options["head_dim"]
    if moe is None:
        return options
    dense = [at for at in range(settings["num_layers"]) if not configs.is_moe(settings, at)]
    return options | {
        "num_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": moe.hidden_dim,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense,
        "first_k_dense_replace": len(dense),
        "norm_topk_prob": moe.renormalizes,
        "routed_scaling_factor": float(moe.routing.scale),
        "n_group": moe.routing.groups,
        "topk_group": moe.routing.top_groups,
        "shared_expert_intermediate_size": moe.shared.hidden_dim,
        "n_shared_experts": moe.shared.hidden_dim // moe.hidden_dim,
    }


def _described(kind: str, settings: dict[str, Any], moe: MoEConfig | None) -> dict[str, Any]:
    family, options = FAMILIES[kind], _options(settings, moe)
    if moe and "moe_intermediate_size" not in family.defaults:
        options["intermediate_size"] = moe.hidden_dim
    names = {key: family.names.get(key, key) for key in family.defaults}
    return {key: options[name] for key, name in names.items() if name in options} | {
        "architectures": [family.architecture],
        "model_type": kind,
        "rope_scaling": rope.from_megatron(settings),
    }


def _misfits(kind: str, settings: dict[str, Any], moe: MoEConfig | None) -> list[str]:
    described = _described(kind, settings, moe)
    try:
        read, read_moe = configs.to_megatron(described)
    except ConfigError as error:
        return [str(error)]
    wanted, found = _function(settings, moe), _function(_with_defaults(read), read_moe)
    nearest = FAMILIES[kind].architecture.removesuffix("ForCausalLM")
    return [
        f"{name}={value!r} cannot be converted: the nearest architecture of transformers, "
        f"{nearest}, would have {found.get(name)!r}"
        for name, value in wanted.items()
        if value != found.get(name)
    ]


def _fitting_kind(settings: dict[str, Any], moe: MoEConfig | None) -> str:
    first = [kind_of(settings[megatron.SOURCE_CONFIG])] if _has_source(settings) else []
    misfits = {
        kind: _misfits(kind, settings, moe)
        for kind in (*first, *FAMILIES)
        if bool(FAMILIES[kind].preset) == bool(moe)
        and ("kv_lora_rank" in FAMILIES[kind].defaults) == settings["multi_latent_attention"]
    }
    if not misfits:
        raise ConfigError("multi_latent_attention cannot be converted in a model without experts")
    kind = min(misfits, key=lambda kind: len(misfits[kind]))
    if misfits[kind]:
        raise ConfigError(misfits[kind][0])
    return kind


def from_megatron(
    settings: dict[str, Any], moe: MoEConfig | None, dtype: torch.dtype
) -> dict[str, Any]:
    """Make a model's `config.json`, but for a sparse attention.

    A model that came from transformers gets its source's, but for what training has changed.

    Args:
        settings: from `complete_settings`.
        moe: likewise.
        dtype: that of the weights.

    Returns:
        The config.
    """
    kind, source = _fitting_kind(settings, moe), settings.get(megatron.SOURCE_CONFIG, {})
    config = _described(kind, settings, moe)
    named = {key: config[key] for key in ("architectures", "model_type")}
    named["dtype"] = str(dtype).removeprefix("torch.")
    if _has_source(settings) and kind_of(source) == kind:
        return _updated(source, config, named["dtype"]) | named
    if moe and "router_aux_loss_coef" in FAMILIES[kind].defaults:
        config["router_aux_loss_coef"] = _balance_coefficient(settings)
    if not _has_source(settings):
        return config | dict.fromkeys(TOKEN_IDS) | source | named
    options = configs.options_in(source)
    kept = {
        key: source[key] for key in source if key in _OF_ANY_FAMILY or key.endswith("_token_id")
    }
    return config | {key: options[key] for key in (*TOKEN_IDS, "attention_dropout")} | kept | named


def _updated(source: dict[str, Any], config: dict[str, Any], dtype: str) -> dict[str, Any]:
    settings, moe = configs.to_megatron(source)
    before = _described(kind_of(source), _with_defaults(settings), moe)
    changed = {key: value for key, value in config.items() if value != before.get(key)}
    changed.pop("attention_dropout", None)  # it is the run's own
    if changed.keys() & {"max_position_embeddings", *_WINDOW_KEYS}:
        changed |= {key: config[key] for key in _WINDOW_KEYS if key in config}
    if changed.keys() & {"rope_theta", "rope_scaling", "partial_rotary_factor"}:
        scaling = config["rope_scaling"]
        changed |= {
            key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
        }
        parameters = {"rope_theta": config["rope_theta"]} | (scaling or {"rope_type": "default"})
        changed |= {"rope_parameters": parameters, "rope_scaling": scaling}
    # In Megatron either kind of bias brings the other, which training then moves from zero.
    changed |= {key: True for key in ("attention_bias", "mlp_bias") if config.get(key)}
    if "torch_dtype" in source:
        changed["torch_dtype"] = dtype
    # The first two name files that are not written.
    dropped: tuple[str, ...] = ("transformers_weights", "auto_map", sparse.KEY)
    dropped += (*sparse.IMPLEMENTATION,) if sparse.KEY in source else ()
    return {key: value for key, value in source.items() if key not in dropped} | changed


def _balance_coefficient(settings: dict[str, Any]) -> float:
    weight = settings.get("moe_aux_loss_coeff", 0.0)
    kinds = settings.get("moe_router_load_balancing_type", "aux_loss")
    weights = dict(zip(_listed(kinds), _listed(weight), strict=False))
    layers = sum(configs.is_moe(settings, layer) for layer in range(settings["num_layers"]))
    factor = configs.balance_per_coefficient(settings["moe_router_topk"], layers)
    return configs.rounded(weights.get("aux_loss", 0.0) / factor)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
