"""Megatron's selective recompute and offloading, for the parts of our layer that they name.

The experts keep two large tensors for backward: their input, and the first matmul's output.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.pipeline_parallel.fine_grained_activation_offload import (
    FineGrainedActivationOffloadingInterface as OffloadingGroup,
)
from megatron.core.pipeline_parallel.fine_grained_activation_offload import PipelineOffloadManager
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_layers import MoE

_INPUT, _PRE_ACTIVATION, _BOTH = "expert_fc1", "moe_act", "fused_group_mlp"


def recomputes(config: Any, module: str) -> bool:
    """Whether `config` names `module` for selective recompute."""
    return config.recompute_granularity == "selective" and module in config.recompute_modules


def _recomputed(forward: Callable[..., Tensor], *arguments: Any, **options: Any) -> Any:
    """Not Megatron's own checkpoint, which gives weights no gradient unless an input needs one."""
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def _only(wanted: Callable[[Tensor], bool]) -> Any:
    """Within Megatron's hooks, which would take the weights as well, keep all else from them."""
    manager = PipelineOffloadManager.get_instance()
    if not getattr(manager, "inside_context", False):  # it has switched offloading off
        return contextlib.nullcontext()

    def pack(tensor: Tensor) -> tuple[bool, Any]:
        if wanted(tensor):
            return True, manager.on_save_for_backward(tensor)
        return False, tensor.detach()

    def unpack(packed: tuple[bool, Any]) -> Any:
        return manager.on_get_saved_tensor(packed[1]) if packed[0] else packed[1]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _offloaded(
    forward: Any, names: list[str], delayed: bool, x: Tensor, choices: Tensor, scores: Tensor,
    *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    """Both tensors are saved by one operation, so they are one group, named after the first."""
    tokens = x.data_ptr()
    others = {tensor.data_ptr() for tensor in (scores, *forward.__self__.parameters())}

    def is_wanted(tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.data_ptr() in others:
            return False
        return (
            _BOTH in names or (_INPUT if tensor.data_ptr() == tokens else _PRE_ACTIVATION) in names
        )

    group = OffloadingGroup(True, x, names[0])
    with group as marked, _only(is_wanted):
        output = forward(marked, choices, scores, *rest, **options)
    if hasattr(group, "group_commit"):  # megatron-core 0.16
        return group.group_commit(output, names[0])
    return group.group_offload(output, delay_offload=delayed)


def save_less(moe: MoE, config: Any) -> None:
    """Make `moe` recompute its shared expert, and offload for its experts, if `config` says so."""
    if moe.shared is not None and recomputes(config, "shared_experts"):
        expert = moe.shared.expert
        vars(expert)["forward"] = functools.partial(_recomputed, expert.forward)
    asked = config.offload_modules if config.fine_grained_activation_offloading else None
    if names := [name for name in (_INPUT, _PRE_ACTIVATION, _BOTH) if name in (asked or ())]:
        delayed = getattr(config, "delay_offload_until_cuda_graph", False)
        forward = functools.partial(_offloaded, moe.experts.forward, names, delayed)
        vars(moe.experts)["forward"] = forward
