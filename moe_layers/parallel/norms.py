"""The norm of a gradient whose parts lie on several ranks, and clipping by it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.parallel.dtensors import local_of
from moe_layers.parallel.groups import Groups, is_dtensor, size_of


def _squared_norm(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """Of these parameters' gradients on this rank, in fp32."""
    total = torch.zeros((), device=device, dtype=torch.float32)
    for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
        values = grad.coalesce().values() if grad.is_sparse else local_of(grad)
        wide = torch.promote_types(values.dtype, torch.float32)
        total += torch.linalg.vector_norm(values, dtype=wide).square().to(device)
    return total


def _squared_norm_of_dtensors(parameters: list[Any], device: torch.device) -> Tensor:
    """Over all ranks, of DTensors that have their whole shapes."""
    alike = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        alike[parameter.device_mesh, _sharded_dims(parameter)].append(parameter)
    total = torch.zeros((), device=device, dtype=torch.float32)
    for (mesh, dims), same_kind in alike.items():
        squares = _squared_norm(same_kind, device)
        for dim in dims:
            dist.all_reduce(squares, group=mesh.get_group(dim))
        total += squares
    return total


def _sharded_dims(tensor: Any) -> tuple[int, ...]:
    return tuple(dim for dim, how in enumerate(tensor.placements) if not how.is_replicate())


def _copies(parameter: Any, groups: Groups) -> int:
    """How many ranks hold the same elements of a split parameter."""
    if not is_dtensor(parameter):
        return size_of(groups.replica)
    mesh = parameter.device_mesh
    return int(mesh.size() // math.prod(mesh.size(dim) for dim in _sharded_dims(parameter)))


def dense_squares(parameters: list[Tensor], device: torch.device) -> Tensor:
    """The squared gradient norm of parameters that are no split experts, with or without FSDP."""
    squares = _squared_norm((p for p in parameters if not is_dtensor(p)), device)
    return squares + _squared_norm_of_dtensors([p for p in parameters if is_dtensor(p)], device)


def total_norm(dense_squares: Tensor, split: Mapping[Tensor, Groups]) -> Tensor:
    """Compute the whole model's gradient norm, counting each expert once. Call it on every rank.

    Args:
        dense_squares: the squared norm of the gradients that are equal on all ranks, a scalar.
        split: this rank's split parameters, or a host's fp32 copies of them, with their groups.

    Returns:
        The 2-norm, a scalar that is equal on all ranks.
    """
    if not split:
        return dense_squares.sqrt()
    parts = (_squared_norm([p], dense_squares.device) / _copies(p, own) for p, own in split.items())
    of_experts = torch.stack(list(parts)).sum()
    dist.all_reduce(of_experts, group=next(iter(split.values())).world)
    return (dense_squares + of_experts).sqrt()


def clip(parameters: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale the gradients in place, so that their `norm` becomes at most `max_norm`."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for parameter in parameters:
        if parameter.grad is not None:
            local_of(parameter.grad).mul_(factor.to(parameter.grad.device))
