"""Patches for torch's tools that take a list of parameters to be the same on all ranks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad

from moe_layers.compat.imports import replacing, when_imported
from moe_layers.compat.registry import patches_of
from moe_layers.compat.state_dicts import watched_shards
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import device_of, local_of
from moe_layers.parallel.groups import Group, is_dtensor, ranks_of
from moe_layers.parallel.norms import clip, total_norm

PATCHES = patches_of("torch")


@PATCHES.permanent(essential=True)
def experts_in_clip_grad_norm() -> None:
    """torch's `clip_grad_norm_` would count one rank's experts, so ranks would drift apart.

    Its two steps are replaced, since callers may have imported the function itself already.
    `get_total_norm` stays as it is: those who call it add up the ranks' norms themselves.
    """

    @replacing(clip_grad, "_get_total_norm")
    def _(original: Any, grads: Any, norm_type: float = 2.0, *options: Any) -> Any:
        owners = {p.grad: (p, shard.groups) for p, shard in watched_shards().items()}
        split = dict(owners[grad] for grad in grads if grad in owners)
        if not split:
            return original(grads, norm_type, *options)
        if float(norm_type) != 2:
            raise ConfigError(f"norm_type={norm_type!r} is not allowed on split experts: use 2")
        by_mesh = defaultdict(list)
        for grad in (grad for grad in grads if grad not in owners):
            by_mesh[grad.device_mesh if is_dtensor(grad) else None].append(grad)
        with torch.no_grad():
            squares = torch.zeros((), device=device_of(next(iter(split))))
            for mesh, dense in by_mesh.items():
                part = original(dense) if mesh is None else original(dense).full_tensor()
                squares += part.float().square().to(squares.device)
            norm = total_norm(squares, split)
        norm = original([norm], norm_type, *options)  # for its `error_if_nonfinite`
        mesh = next((mesh for mesh in by_mesh if mesh is not None), None)
        return norm if mesh is None else _replicated(norm, mesh)

    @replacing(clip_grad, "_clip_grads_with_norm_")
    def _(original: Any, parameters: Any, max_norm: float, norm: Tensor, *options: Any) -> None:
        if watched_shards().keys().isdisjoint(parameters):
            original(parameters, max_norm, norm, *options)
        else:
            with torch.no_grad():
                clip(parameters, max_norm, local_of(norm))


def _replicated(norm: Tensor, mesh: Any) -> Tensor:
    """Under FSDP, callers expect a DTensor."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(norm, mesh)


@PATCHES.permanent(essential=True)
def protect_experts_from_optimizers() -> None:
    """`ZeroRedundancyOptimizer` and model averaging would mix different ranks' experts."""
    when_imported("torch.distributed.optim.zero_redundancy_optimizer", _patch_zero)
    when_imported("torch.distributed.algorithms.model_averaging.utils", _patch_averaging)


def _refuse_mixing(tool: str, parameters: Iterable[Tensor], group: Group) -> None:
    ranks, split = set(ranks_of(group or dist.group.WORLD)), watched_shards()
    if any(ranks - {*ranks_of(split[p].groups.replica)} for p in parameters if p in split):
        raise ConfigError(
            f"{tool} would mix the experts of different ranks: give them one of their own, with "
            "process_group=groups.replica, or use moe_layers.fully_shard(module, groups)"
        )


def _patch_zero(module: Any) -> None:
    # It runs in the constructor and in `add_param_group`, before any weight is sent.
    @replacing(module.ZeroRedundancyOptimizer, "_partition_parameters")
    def _(original: Any, zero: Any, *arguments: Any, **options: Any) -> Any:
        if not zero._partition_parameters_cache:
            trained = [weight for group in zero.param_groups for weight in group["params"]]
            _refuse_mixing("a ZeroRedundancyOptimizer", trained, zero.process_group)
        return original(zero, *arguments, **options)


def _patch_averaging(module: Any) -> None:
    @replacing(module, "average_parameters")
    def _(original: Any, params: Iterable[Tensor], process_group: Group) -> None:
        _refuse_mixing("a model averager", params := list(params), process_group)
        original(iter(params), process_group)
