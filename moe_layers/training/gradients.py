"""After backward: average gradients over ranks, and clip them by their norm over all ranks."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_layers.experts.module import Experts
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import Group, Groups, size_of
from moe_layers.training.averaging import average


def split_parameters(model: nn.Module) -> dict[nn.Parameter, Groups]:
    """The parameters that differ from rank to rank, with their layers' groups."""
    return {
        parameter: module.groups
        for module in model.modules()
        if isinstance(module, Experts) and module.groups.splits_experts
        for parameter in module.parameters()
    }


def _checked(model: nn.Module, groups: Groups | None) -> tuple[dict[nn.Parameter, Groups], Group]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass the module, not its parameters")
    split, world = split_parameters(model), None if groups is None else groups.world
    layers = (module for module in model.modules() if isinstance(module, Experts))
    if {size_of(layer.groups.world) for layer in layers} - {1, size_of(world)}:
        raise ConfigError("the model's layers run on other ranks: pass the groups that they have")
    return split, world


def sync_gradients(model: nn.Module, groups: Groups | None) -> None:
    """Leave on every rank the gradient of the mean of the data-parallel ranks' losses.

    Call it on every rank, after the last backward of a step. Calling it more often does no harm.
    Parameters that a `DistributedDataParallel` in `model` reduces are left to it.
    """
    split, world = _checked(model, groups)
    wrapped = {
        parameter
        for wrapper in model.modules()
        if isinstance(wrapper, DistributedDataParallel)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
    # Tensor ranks hold equal gradients in theory. Averaging over them too makes the bits equal.
    average([p for p in model.parameters() if p not in split and p not in wrapped], world)
    sync_replicas(model)
    _share_overflow(split, world)


@torch.no_grad()
def _share_overflow(split: dict[nn.Parameter, Groups], world: Group) -> None:
    """A loss scaler looks at its own rank alone, and all ranks must skip the same steps."""
    if not split:
        return
    grads = [p.grad for p in split if p.grad is not None and p.numel()]
    signal = torch.zeros((), device=next(iter(split)).device, dtype=torch.float32)
    for grad in grads:
        signal += grad.sum(dtype=torch.float32) * 0  # 0, or NaN
    dist.all_reduce(signal, group=world)
    for grad in grads:
        grad[(0,) * grad.dim()] += signal


def sync_replicas(model: nn.Module) -> None:
    """The experts' part of `sync_gradients`, for hosts that reduce the rest themselves."""
    by_group = defaultdict(list)
    for parameter, groups in split_parameters(model).items():
        by_group[groups.replica].append(parameter)
    for group, parameters in by_group.items():
        average(parameters, group)


def squared_norm(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """Of these parameters' gradients on this rank, in fp32."""
    total = torch.zeros((), device=device, dtype=torch.float32)
    for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
        values = grad.coalesce().values() if grad.is_sparse else grad
        wide = torch.promote_types(values.dtype, torch.float32)
        total += torch.linalg.vector_norm(values, dtype=wide).square().to(device)
    return total


def total_norm(
    of_common: Tensor, split: dict[Tensor, Groups] | dict[nn.Parameter, Groups]
) -> Tensor:
    """Add all ranks' experts, each once, to the squared norm of what all ranks hold."""
    if not split:
        return of_common.sqrt()
    parts = (squared_norm([p], of_common.device) / size_of(own.replica) for p, own in split.items())
    of_experts = torch.stack(list(parts)).sum()
    dist.all_reduce(of_experts, group=next(iter(split.values())).world)
    return (of_common + of_experts).sqrt()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, groups: Groups | None = None) -> Tensor:
    """Scale the gradients to a norm of at most `max_norm`, and return their norm before that.

    It is the whole model's norm, and the same on every rank. Call it after `sync_gradients`.
    """
    split, _ = _checked(model, groups)
    if not max_norm > 0:
        raise ConfigError(f"max_norm={max_norm!r} is not allowed: use a number above 0, or inf")
    parameters = list(model.parameters())
    device = next(iter(split or parameters), torch.empty(0)).device
    norm = total_norm(squared_norm((p for p in parameters if p not in split), device), split)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor.to(parameter.grad.device))
    return norm
