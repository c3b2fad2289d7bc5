"""`--moe-use-upcycling`: Megatron converts as for its own layer, and we stack the experts."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from moe_layers import MoE
from moe_layers.convert.formats.megatron import EXPERT_KEYS
from moe_layers.options import ConfigError

_OUR_ROUTER, _ROUTER = "mlp.moe.router.weight", "mlp.router.weight"


def _bare(kind: Any, **attributes: Any) -> Any:
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def _refuse(layer: Any) -> None:
    ours = layer.moe.config
    if ours.latent.dim:
        raise ConfigError(
            "--moe-use-upcycling cannot fill latent experts from a dense feed-forward: "
            "drop it, or --moe-latent-size"
        )
    if ours.num_experts != layer.config.num_moe_experts:
        raise ConfigError(
            "--moe-use-upcycling gives all layers --num-experts: drop --moe-experts-per-layer"
        )


def upcycled_state(
    convert: Callable[..., dict[str, Any]], model: Any, dense_model: Any
) -> dict[str, Any]:
    """The state dict with which `model` starts from `dense_model`.

    Args:
        convert: Megatron's function for that, which knows only its own layer.
        model: A chunk of the MoE model, unwrapped.
        dense_model: The same chunk of the dense one.
    """
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(getattr(module, "moe", None), MoE)
    }
    if not layers:
        return convert(model, dense_model)
    for layer in layers.values():
        _refuse(layer)
    first = next(iter(layers.values()))
    own_layer = _bare(
        MoELayer, config=first.config, ep_group=first.ep_group,
        num_local_experts=first.num_local_experts, experts=_bare(SequentialMLP),
    )  # fmt: skip
    # Without the experts, which Megatron would copy only to have them replaced.
    start = {
        key.replace(_OUR_ROUTER, _ROUTER): value
        for key, value in model.state_dict().items()
        if ".moe.experts." not in key
    }
    view = SimpleNamespace(named_modules=lambda: [("mlp", own_layer)], state_dict=lambda: start)
    state = convert(view, dense_model)
    for prefix, layer in layers.items():
        for name, _ in layer.experts.named_parameters():
            linear = EXPERT_KEYS[f"experts.{name}"].removeprefix("experts.experts.")
            each = f"{prefix}.experts.local_experts.{{}}.{linear}"
            weight = torch.stack(
                [state.pop(each.format(at)) for at in range(first.num_local_experts)]
            )
            if name == "out_proj.bias":  # Megatron's tensor ranks each hold all of it
                weight = weight[:, layer.experts.shard.share_of(weight.shape[1])]
            state[f"{prefix}.moe.experts.{name}"] = weight
    # Layers that stay dense have their weights already.
    return {
        key.replace(_ROUTER, _OUR_ROUTER): value
        for key, value in state.items()
        if ".experts.local_experts." not in key
    }
