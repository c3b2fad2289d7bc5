"""Megatron's `TransformerConfig` as a `MoEConfig`."""

from typing import Any

import torch.nn.functional as F
from megatron.core.activations import fast_gelu, quick_gelu, squared_relu
from megatron.core.fusions import fused_bias_geglu

from moe_layers import MoEConfig, presets
from moe_layers.config import ACTIVATIONS, experts_of_layers
from moe_layers.convert.formats.megatron import GLU_FIELDS, QUICK_GELU_SLOPE
from moe_layers.options import ConfigError, as_text, unflatten
from moe_megatron.config import routing_fields
from moe_megatron.config.fields import refuse_what_cannot_be_honoured
from moe_megatron.config.options import FLAGS, OPTIONS, PluginOptions

_QUICK_GELUS = (quick_gelu, fused_bias_geglu.quick_gelu)  # --quick-geglu gives the second
# (function, gated) -> name
_ACTIVATIONS = {
    (F.silu, True): "swiglu",
    **{(function, True): "swiglu" for function in _QUICK_GELUS},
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
            + OPTIONS["activation"].allowed
        )
    return _ACTIVATIONS[function, gated]


def _activation_options(config: Any, chosen: str | None) -> dict[str, Any]:
    """`chosen` is `--moe-activation`. Megatron's fields are for its dense layers too."""
    name = chosen or _activation(config)
    options: dict[str, Any] = {"activation": name}
    if not chosen and config.activation_func in _QUICK_GELUS:
        options["glu.sigmoid_slope"] = QUICK_GELU_SLOPE
    for field, path in GLU_FIELDS.items():
        value, option = getattr(config, field), OPTIONS[path]
        if ACTIVATIONS[name][1]:
            options[path] = option.check(value, field)
        elif value != option.default and not config.gated_linear_unit:
            raise ConfigError(
                f"{field}={value!r} would have no effect, since no activation has a gate: "
                f"drop --{field.replace('_', '-')}, or add --swiglu or --quick-geglu"
            )
    return options


def moe_pattern(config: Any) -> list[bool]:
    """For each layer of the whole model in `config`, whether it is an MoE layer."""
    every = config.moe_layer_freq
    if not config.num_moe_experts:
        return [False] * config.num_layers
    if isinstance(every, int):
        return [index % every == 0 for index in range(config.num_layers)]
    return [bool(chosen) for chosen in every]


def expert_counts(config: Any) -> dict[int, int]:
    """The number of experts of each MoE layer in `config`, by its index in the whole model."""
    indices = [index for index, chosen in enumerate(moe_pattern(config)) if chosen]
    if not indices:
        return {}
    per_layer = PluginOptions.of(config).moe.get("experts_per_layer")
    counts = experts_of_layers(per_layer, len(indices), "--moe-experts-per-layer")
    return {at: count or config.num_moe_experts for at, count in zip(indices, counts, strict=True)}


def layer_config(config: Any, num_experts: int | None = None) -> MoEConfig:
    """The config of one MoE layer: a preset, then Megatron's fields, then our own options.

    Args:
        config: Megatron's `TransformerConfig`.
        num_experts: This layer's, if not `config.num_moe_experts`.

    Raises:
        ConfigError: For a field that cannot be honoured, or that contradicts a flag of ours.
    """
    refuse_what_cannot_be_honoured(config)
    own = PluginOptions.of(config).moe
    values = {
        "model_dim": config.hidden_size,
        "hidden_dim": config.moe_ffn_hidden_size,
        "num_experts": num_experts or config.num_moe_experts,
        **_activation_options(config, own.get("activation")),
        "bias": bool(config.add_bias_linear),
        "routing.bias": bool(config.add_bias_linear),
    }
    preset = own.get("preset")
    ours = presets.fill(preset, values | own)
    for field, path, value, stated in routing_fields.translated(config, ours):
        if stated and own.get(path, value) != value:
            raise ConfigError(
                f"{field}={getattr(config, field)!r} contradicts "
                f"{FLAGS[path]} {as_text(own[path])}: drop one"
            )
        # Megatron's defaults fill what a preset leaves open, but would undo its loss and its k.
        open_in_preset = path not in ours and not path.startswith(("losses.", "routing.renorm"))
        if stated or not preset or open_in_preset:
            values[path] = value
    return unflatten(MoEConfig, presets.fill(preset, values | own))
