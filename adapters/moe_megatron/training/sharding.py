"""Megatron's FSDP wrappers are refused: they take stacked experts for dense weights."""

from typing import Any

from torch import nn

from moe_layers import MoE
from moe_layers.options import ConfigError
from moe_megatron.compat import hooks
from moe_megatron.config.fields import FSDP_FLAGS, fsdp_refusal


def _refuse(wrapper: type, *arguments: Any) -> None:
    modules = [one for one in arguments if isinstance(one, nn.Module)]
    if any(isinstance(one, MoE) for module in modules for one in module.modules()):
        megatrons, torchs = FSDP_FLAGS
        raise ConfigError(fsdp_refusal(torchs if "Torch" in wrapper.__name__ else megatrons))


def install() -> None:
    """Make each of Megatron's FSDP wrappers refuse a model that holds our layer."""
    hooks.fsdp_wrappers(_refuse)
