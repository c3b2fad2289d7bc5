"""Megatron's FSDP wrappers are refused: they take stacked experts for dense weights."""

from typing import Any

from torch import nn

from moe_layers import MoE
from moe_layers.options import ConfigError
from moe_megatron.compat import hooks


def _refuse(wrapper: type, *arguments: Any) -> None:
    modules = [one for one in arguments if isinstance(one, nn.Module)]
    if any(isinstance(one, MoE) for module in modules for one in module.modules()):
        flag = "--use-torch-fsdp2" if "Torch" in wrapper.__name__ else "--use-megatron-fsdp"
        raise ConfigError(
            f"moe_megatron cannot honour {flag} ({wrapper.__name__} would reduce and save the "
            "stacked experts wrongly): leave it out, and shard the state with "
            "--use-distributed-optimizer and --expert-model-parallel-size"
        )


def install() -> None:
    """Make each of Megatron's FSDP wrappers refuse a model that holds our layer."""
    hooks.fsdp_wrappers(_refuse)
