"""After backward: average gradients over ranks, and clip them by their norm over all ranks."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import device_of, local_of, reshard
from moe_layers.parallel.groups import Group, Groups, is_dtensor, ranks_of, size_of
from moe_layers.parallel.norms import clip, dense_squares, total_norm
from moe_layers.parallel.shard import refuse_unplaced, shards_in, split_parameters
from moe_layers.training.averaging import average


def _split_groups(model: nn.Module, groups: Groups | None) -> dict[Tensor, Groups]:
    """The groups of each split parameter, after checking the public functions' arguments."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass the module, not its parameters")
    reshard(model)
    refuse_unplaced(model)
    shards, ranks = shards_in(model), size_of(groups.world) if groups else 1
    if {size_of(shard.groups.world) for shard in shards.values()} - {1, ranks}:
        raise ConfigError("the model's layers run on other ranks: pass the groups that they have")
    return {parameter: shard.groups for parameter, shard in shards.items() if shard.is_split}


def sync_gradients(model: nn.Module, groups: Groups | None) -> None:
    """Leave on every rank the gradient of the mean of the data-parallel ranks' losses.

    Call it on every rank, after the last backward of a step. Calling it more often does no harm.
    Parameters that FSDP or a `DistributedDataParallel` in `model` reduces are left to it.

    Args:
        model: the whole model, wrapped or not. Its gradients are changed in place.
        groups: the groups that its layers were given; None on one process.
    """
    split, world = _split_groups(model, groups), groups.world if groups else None
    wrapped = {
        parameter
        for wrapper in model.modules()
        if isinstance(wrapper, DistributedDataParallel)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
    # Tensor ranks hold equal gradients in theory. Averaging over them too makes the bits equal.
    dense = [p for p in model.parameters() if p not in split and p not in wrapped]
    average([p for p in dense if not is_dtensor(p)], world)
    sharded = [p for p in dense if is_dtensor(p) and p.grad is not None]
    if groups is not None:
        _average_across_meshes(sharded, groups)
    sync_replicas(model)
    if split:
        _share_overflow([*split, *sharded], world)


def _average_across_meshes(sharded: list[Any], groups: Groups) -> None:
    """A mesh of the data ranks has copies on the tensor ranks, and the other way round."""
    by_mesh = defaultdict(list)
    for parameter in sharded:
        if parameter.device_mesh.size() < size_of(groups.world):
            local = local_of(parameter).requires_grad_()
            local.grad = local_of(parameter.grad)
            by_mesh[parameter.device_mesh].append(local)
    for mesh, parts in by_mesh.items():
        ranks = sorted(mesh.mesh.flatten().tolist())
        if ranks not in (ranks_of(groups.data), ranks_of(groups.tensor)):
            raise ConfigError(
                f"a weight is sharded over ranks {ranks}, which are neither all data ranks nor the "
                "tensor ranks: use moe_layers.fully_shard(module, groups)"
            )
        average(parts, groups.tensor if ranks == ranks_of(groups.data) else groups.data)


@torch.no_grad()
def _share_overflow(parameters: list[Tensor], world: Group) -> None:
    """A loss scaler looks at its own rank alone, and all ranks must skip the same steps."""
    grads = [local_of(p.grad) for p in parameters if p.grad is not None and local_of(p).numel()]
    signal = torch.zeros((), device=device_of(parameters[0]), dtype=torch.float32)
    for grad in grads:
        signal += grad.sum(dtype=torch.float32) * 0  # 0, or NaN
    dist.all_reduce(signal, group=world)
    for grad in grads:
        grad[(0,) * grad.dim()] += signal.to(grad.device)


def sync_replicas(model: nn.Module) -> None:
    """Average the split experts' gradients over their replicas. Call it on every rank.

    It is the experts' part of `sync_gradients`, for hosts that all-reduce the rest themselves.

    Args:
        model: the whole model. Its gradients are changed in place.
    """
    by_group = defaultdict(list)
    for parameter, shard in split_parameters(model).items():
        if not is_dtensor(parameter):
            by_group[shard.groups.replica].append(parameter)
    for group, parameters in by_group.items():
        average(parameters, group)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, groups: Groups | None = None) -> Tensor:
    """Clip the gradients by the whole model's norm. Call it on every rank, after `sync_gradients`.

    Args:
        model: the whole model, wrapped or not. Its gradients are scaled in place.
        max_norm: the largest 2-norm that is left; `inf` only measures it.
        groups: the groups that its layers were given; None on one process.

    Returns:
        The norm before clipping: an fp32 scalar that is equal on all ranks.
    """
    split = _split_groups(model, groups)
    if not max_norm > 0:
        raise ConfigError(f"max_norm={max_norm!r} is not allowed: use a number above 0, or inf")
    parameters = list(model.parameters())
    device = device_of(next(iter(split or parameters), torch.empty(0)))
    norm = total_norm(dense_squares([p for p in parameters if p not in split], device), split)
    clip(parameters, max_norm, norm)
    return norm
