"""Gradient-accumulation fusion: the experts' kernels add straight into Megatron's `main_grad`."""

from typing import Any

import torch
from torch import Tensor

from moe_layers import MoE
from moe_layers.kernels.ops.accumulation import Accumulator, Buffer


class _MainGrad(Accumulator):
    weight: Any

    @property
    def dtype(self) -> torch.dtype:
        return self.next_buffer().tensor.dtype

    def next_buffer(self) -> Buffer:
        return Buffer(self.weight.main_grad, add=True)

    def finish(self) -> Tensor:
        # Megatron's hook, which starts an overlapped reduction, insists on a gradient. The flag
        # makes it drop this one unread, unless the weight has other gradients to add as well.
        self.weight.grad_added_to_main_grad = True
        # The next microbatch may run compiled, and then its gradient must not be dropped.
        torch.autograd.Variable._execution_engine.queue_callback(
            lambda: setattr(self.weight, "grad_added_to_main_grad", False)
        )
        is_read = getattr(self.weight, "zero_out_wgrad", False) or torch.is_anomaly_enabled()
        return (torch.zeros_like if is_read else torch.empty_like)(self.weight)


def _accumulator(weight: Tensor) -> Accumulator | None:
    """Only Megatron's `DistributedDataParallel` is known to keep `main_grad` this way."""
    marks = vars(weight)
    in_ddp = "grad_added_to_main_grad" in marks and "__fsdp_param__" not in marks
    return _MainGrad(weight) if in_ddp and marks.get("main_grad") is not None else None


def fuse_gradient_accumulation(moe: MoE) -> None:
    """Make the routed and shared experts add their matrices' gradients into `main_grad`.

    Args:
        moe: A layer that Megatron's `DistributedDataParallel` will wrap. Until it does, gradients
            go to `grad` as usual.
    """
    moe.experts.host_accumulator = _accumulator
    if moe.shared is not None:
        moe.shared.expert.host_accumulator = _accumulator
