"""Megatron's routing fields as our options."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from moe_layers.options import ConfigError
from moe_megatron.config.options import PluginOptions

_LOSSES = {
    "aux_loss": "losses.balance",
    "seq_aux_loss": "losses.sequence",
    "global_aux_loss": "losses.global_batch",
}


class Translated(NamedTuple):
    """The `value` that Megatron's `field` gives our option at `path`."""

    field: str
    path: str
    value: Any
    stated: bool  # by the user, so that it overrides a preset


def _stated(config: Any, field: str) -> bool:
    """Whether the user set the field: it is on the command line, or differs from its default."""
    default = next(one.default for one in dataclasses.fields(config) if one.name == field)
    typed = "--" + field.replace("_", "-") in PluginOptions.of(config).typed_flags
    return typed or getattr(config, field) not in (default, [default])


def translated(config: Any, own: dict[str, Any]) -> Iterator[Translated]:
    """Each routing field of a `TransformerConfig` as one of our options.

    Args:
        config: Megatron's config.
        own: What our flags and their preset give, by path.
    """
    for field, path, value in (*_scores(config, own), *_capacity(config, own), *_extras(config)):
        if value is not None:
            yield Translated(field, path, value, _stated(config, field))
    yield from _losses(config, "preset" in own)


def _scores(config: Any, own: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    function, before = config.moe_router_score_function, config.moe_router_pre_softmax
    if function not in ("softmax", "sigmoid"):
        raise ConfigError(
            f"moe_router_score_function={function!r} is not supported: use softmax or sigmoid"
        )
    yield "moe_router_topk", "top_k", config.moe_router_topk
    yield "moe_router_topk_scaling_factor", "routing.scale", config.moe_router_topk_scaling_factor
    top_groups = config.moe_router_group_topk
    if top_groups or "routing.groups" in own:
        yield "moe_router_num_groups", "routing.groups", config.moe_router_num_groups
        yield "moe_router_group_topk", "routing.top_groups", top_groups
    # A softmax over the chosen logits equals renormalising the chosen probabilities, but groups
    # rank differently by their logits.
    by_logits = function == "softmax" and top_groups and not before
    yield (
        "moe_router_score_function",
        "routing.score",
        "softmax_after_top_k" if by_logits else function,
    )
    if function == "softmax":
        yield "moe_router_pre_softmax", "routing.renormalize", not before


def _capacity(config: Any, own: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    factor, policy = config.moe_expert_capacity_factor, config.moe_token_drop_policy
    if policy not in ("probs", "position"):
        raise ConfigError(
            f"moe_token_drop_policy={policy!r} is not supported: use probs or position"
        )
    yield "moe_expert_capacity_factor", "capacity.factor", factor
    limited = any(path.startswith("capacity.") for path in own)
    if limited and factor is None and _stated(config, "moe_expert_capacity_factor"):
        yield "moe_expert_capacity_factor", "capacity.drop", False  # Megatron's -1
    if factor is not None or (limited and _stated(config, "moe_token_drop_policy")):
        yield "moe_token_drop_policy", "capacity.overflow", policy.replace("probs", "score")


def _extras(config: Any) -> Iterator[tuple[str, str, Any]]:
    yield "moe_z_loss_coeff", "losses.z", config.moe_z_loss_coeff
    yield "moe_input_jitter_eps", "noise.jitter", config.moe_input_jitter_eps
    yield (
        "moe_router_enable_expert_bias",
        "routing.balancing_bias",
        config.moe_router_enable_expert_bias,
    )
    yield (
        "moe_router_bias_update_rate",
        "routing.balancing_rate",
        config.moe_router_bias_update_rate,
    )
    yield (
        "moe_apply_probs_on_input",
        "routing.weigh",
        "input" if config.moe_apply_probs_on_input else None,
    )
    yield (
        "moe_router_force_load_balancing",
        "routing.random_logits",
        config.moe_router_force_load_balancing,
    )
    if getattr(config, "moe_router_force_biased", None) is not None:  # not in 0.16
        yield "moe_router_force_biased", "routing.random_logits", True
    width = config.moe_shared_expert_intermediate_size
    yield "moe_shared_expert_intermediate_size", "shared.hidden_dim", width
    yield (
        "moe_shared_expert_gate",
        "shared.gate",
        "sigmoid" if config.moe_shared_expert_gate else None,
    )
    yield "moe_latent_size", "latent.dim", config.moe_latent_size
    if getattr(config, field := "moe_use_norm_before_up_proj", False):  # 0.16 lacks it
        yield field, "latent.norm", "rms" if config.normalization == "RMSNorm" else "layer"
        yield "layernorm_epsilon", "latent.norm_eps", config.layernorm_epsilon
        zero_centered = config.layernorm_zero_centered_gamma
        yield "layernorm_zero_centered_gamma", "latent.norm_zero_centered", zero_centered


def _losses(config: Any, has_preset: bool) -> Iterator[Translated]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    kinds = listed(config.moe_router_load_balancing_type)
    if set(kinds) - {*_LOSSES, "none"}:
        raise ConfigError(
            f"moe_router_load_balancing_type={config.moe_router_load_balancing_type!r} "
            f"is not supported: use {', '.join(_LOSSES)} or none"
        )
    if (
        has_preset
        and set(kinds) - {"aux_loss", "none"}
        and not _stated(config, "moe_aux_loss_coeff")
    ):
        raise ConfigError(
            f"moe_router_load_balancing_type={config.moe_router_load_balancing_type!r} would "
            "replace the preset's loss by one of weight 0: add --moe-aux-loss-coeff"
        )
    weights = dict(zip(kinds, listed(config.moe_aux_loss_coeff), strict=False))
    for kind, path in _LOSSES.items():
        field = "moe_aux_loss_coeff" if kind in weights else "moe_router_load_balancing_type"
        yield Translated(field, path, weights.get(kind, 0.0), _stated(config, field))
