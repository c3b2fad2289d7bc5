"""Megatron's `TransformerConfig` as a `MoEConfig`."""

from typing import Any

import torch.nn.functional as F
from megatron.core.activations import fast_gelu, squared_relu

from moe_layers import MoEConfig
from moe_layers.options import ConfigError, unflatten
from moe_megatron import own_options
from moe_megatron.fields import refuse_what_cannot_be_honoured

# (function, gated) -> name
_ACTIVATIONS = {
    (F.silu, True): "swiglu",
    (F.gelu, True): "geglu",
    (F.gelu, False): "gelu",
    (fast_gelu, False): "gelu_tanh",
    (F.relu, False): "relu",
    (squared_relu, False): "squared_relu",
}


def _activation(config: Any) -> str:
    function, gated = config.activation_func, bool(config.gated_linear_unit)
    if (function, gated) not in _ACTIVATIONS:
        raise ConfigError(
            f"activation_func={getattr(function, '__name__', function)} with "
            f"gated_linear_unit={gated} has no fused kernel: give the experts --moe-activation, "
            + own_options.OPTIONS["activation"].allowed
        )
    return _ACTIVATIONS[function, gated]


def _balance_weight(config: Any) -> float:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    kinds, weights = (
        listed(config.moe_router_load_balancing_type),
        listed(config.moe_aux_loss_coeff),
    )
    if set(kinds) - {"aux_loss", "none"}:
        raise ConfigError(
            f"moe_router_load_balancing_type={config.moe_router_load_balancing_type!r} "
            "is not supported: use aux_loss or none"
        )
    return weights[kinds.index("aux_loss")] if "aux_loss" in kinds else 0.0


def _refuse_values(config: Any) -> None:
    """Of fields that are otherwise honoured."""
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        raise ConfigError(
            f"tensor_model_parallel_size={config.tensor_model_parallel_size} would send "
            "every token "
            "to its experts several times: add --sequence-parallel"
        )
    if config.moe_router_dtype == "fp64":
        raise ConfigError("moe_router_dtype='fp64' is not supported: the router runs in fp32")
    if config.transformer_impl not in ("local", "transformer_engine"):
        raise ConfigError(
            f"transformer_impl={config.transformer_impl!r} is not supported: "
            "use local or transformer_engine"
        )
    offloaded = (
        set(config.offload_modules or ()) if config.fine_grained_activation_offloading else set()
    )
    if inner := sorted(
        name for name in offloaded if "expert" in name or "moe" in name or "group_mlp" in name
    ):
        raise ConfigError(f"offload_modules={inner} is not supported: leave those out")


def layer_config(config: Any) -> MoEConfig:
    refuse_what_cannot_be_honoured(config)
    _refuse_values(config)
    own = own_options.from_environment()
    values = {
        "model_dim": config.hidden_size,
        "hidden_dim": config.moe_ffn_hidden_size,
        "num_experts": config.num_moe_experts,
        "top_k": config.moe_router_topk,
        "activation": own.get("activation") or _activation(config),
        "bias": bool(config.add_bias_linear),
        "routing.bias": bool(config.add_bias_linear),
        # A softmax over the chosen logits equals renormalising the chosen probabilities.
        "routing.renormalize": not config.moe_router_pre_softmax,
        "losses.balance": _balance_weight(config),
        "losses.z": config.moe_z_loss_coeff,
    }
    return unflatten(MoEConfig, values | own)
