"""The end of a step for load balancing: all-reduce the experts' loads, and move the biases."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import reshard
from moe_layers.parallel.groups import Group, Groups, is_dtensor, size_of
from moe_layers.parallel.shared_tokens import summed
from moe_layers.routing.balancing import Balancing
from moe_layers.routing.router import Router


def _balancers(model: nn.Module) -> dict[Balancing, Router]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass the module")
    routers = [module for module in model.modules() if isinstance(module, Router)]
    return {router.balancing: router for router in routers if router.balancing is not None}


def _groups_of_wrappers(model: nn.Module, routers: list[Router]) -> list[Group]:
    """Layers without groups are still replicas of each other if DDP or FSDP makes them so."""
    if not dist.is_initialized():
        return []
    for wrapper in model.modules():
        if isinstance(wrapper, DistributedDataParallel) and {*routers} <= {*wrapper.modules()}:
            return [wrapper.process_group]
    reshard(model)
    weight: Any = next(routers[0].parameters())
    return weight.device_mesh.get_all_groups() if is_dtensor(weight) else []


@torch.no_grad()
def update_balance(model: nn.Module, groups: Groups | None = None) -> None:
    """End a step: move each balancing bias towards an even load, and start counting anew.

    Call it on every rank after each optimizer step. It does nothing unless a layer has
    `routing.balancing_bias` or `losses.global_batch`. A frozen router's bias stays where it is,
    unless `routing.balance_when_frozen` is set.

    Args:
        model: any module that holds MoE layers, wrapped or not.
        groups: the ranks whose loads are summed; by default the layers' own. If they have none,
            they are those of a DDP or FSDP in `model`.
    """
    balancers = _balancers(model)
    if not balancers:
        return
    world = (groups or next(iter(balancers)).groups).world
    if {size_of(one.groups.world) for one in balancers} - {1, size_of(world)}:
        raise ConfigError("the model's layers run on other ranks: pass the groups that they have")
    # Tensor ranks that share tokens count them as often on every expert, which keeps each sign.
    loads = [one.own_load for one in balancers]
    summed_loads = torch.cat(loads)
    for group in [world] if groups or world else _groups_of_wrappers(model, [*balancers.values()]):
        summed_loads = summed(summed_loads, group)
    totals = summed_loads.split([len(load) for load in loads])
    for (balancer, router), total in zip(balancers.items(), totals, strict=True):
        balancer.finish_step(total, router.moves_bias)


@contextlib.contextmanager
def not_counting(model: nn.Module) -> Iterator[None]:
    """Leave the forward passes in this context out of the step's load.

    It is for a dummy batch, which a rank runs only to take part in the others' all-to-alls.

    Args:
        model: any module that holds MoE layers.
    """
    balancers = _balancers(model)
    before = {balancer: balancer.counting for balancer in balancers}
    for balancer in balancers:
        balancer.counting = False
    try:
        yield
    finally:
        for balancer, counting in before.items():
            balancer.counting = counting
