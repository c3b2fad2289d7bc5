"""Tensor ranks that hold the same tokens: each works out a part of every sum."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.parallel.groups import Group, size_of


def summed(tensor: Tensor, group: Group) -> Tensor:
    if size_of(group) == 1:
        return tensor
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class SumGradients(torch.autograd.Function):
    """On the way in. One node for all tensors, so that all ranks reduce them in one order."""

    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(summed(grad, ctx.group) for grad in grads)


class SumOutputs(torch.autograd.Function):
    """On the way out."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return summed(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def check_same_tokens(column_sums: Tensor, group: Group) -> None:
    """Different tokens would be summed together without any error."""
    everyone = [torch.empty_like(column_sums) for _ in range(group.size())]
    dist.all_gather(everyone, column_sums, group)
    if not torch.allclose(torch.stack(everyone), everyone[0], rtol=1e-4, atol=0, equal_nan=True):
        raise ValueError(
            "the tensor ranks were given different tokens: choose a rank's batch by "
            "groups.data_rank, and give tensor ranks the same weights and the same seed"
        )
