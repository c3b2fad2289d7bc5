"""Balancing that looks at a whole step: the bias of DeepSeek-V3, and the global batch's load."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import Groups, size_of
from moe_layers.parallel.shared_tokens import summed

_CALLS_BEFORE_WARNING = 1024


def _recomputing() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class Balancing(nn.Module):
    """The counts are not buffers, or `DistributedDataParallel` would give all ranks rank 0's."""

    bias: Tensor | None

    def __init__(self, config: MoEConfig, groups: Groups, device: Any) -> None:
        super().__init__()
        self.groups, self._rate = groups, config.routing.balancing_rate
        zeros = torch.zeros(config.num_experts, device=device, dtype=torch.float32)
        self.register_buffer("bias", zeros if config.routing.balancing_bias else None)
        self.own_load = zeros.long()  # of this rank, in this step
        self.global_load = zeros.long()  # of all ranks, as the losses count it
        self.counting = True
        self._calls = 0

    def reset(self) -> None:
        for state in (self.bias, self.own_load, self.global_load):
            if state is not None:
                state.zero_()

    def count(self, demand: Tensor) -> None:
        if self.own_load.device != demand.device:  # `assign=True` has moved the weights alone
            self.own_load, self.global_load = torch.zeros_like(demand), torch.zeros_like(demand)
        if not self.training or _recomputing():
            return
        if self.counting:
            self.own_load.add_(demand)
        if not torch.compiler.is_compiling():
            self._calls += 1
            if self._calls == _CALLS_BEFORE_WARNING:
                warnings.warn(
                    f"moe-layers: {self._calls} calls without update_balance(model, groups): the "
                    "balancing bias and the global-batch loss need it after each optimizer step",
                    stacklevel=1,
                )

    def load_so_far(self, load: Tensor) -> Tensor:
        """Of the step's microbatches up to this one, on all data-parallel ranks."""
        if not self.training:
            return load
        if not _recomputing():
            self.global_load.add_(summed(load * self.counting, self.groups.data))
        return self.global_load.clone()

    def finish_step(self, load: Tensor) -> None:
        """`load` is the sum of `own_load` over the ranks."""
        if self.bias is not None:
            self.bias += self._rate * (load.sum() - len(load) * load).sign().float()
        self.own_load.zero_()
        self.global_load.zero_()
        self._calls = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to a device, but not to a dtype: in bf16, 1 + 0.001 is 1."""

        def moved(state: Tensor) -> Tensor:
            changed = fn(state)
            return changed if changed.dtype == state.dtype else state.to(changed.device)

        self.own_load, self.global_load = (
            torch.zeros_like(load, device=fn(load).device) if load.is_meta else moved(load)
            for load in (self.own_load, self.global_load)
        )
        super()._apply(moved, recurse)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.bias is not None:  # `assign=True` brings the checkpoint's dtype
            self.bias = self.bias.float()


def _balancers(model: nn.Module) -> list[Balancing]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass the module")
    return [module for module in model.modules() if isinstance(module, Balancing)]


@torch.no_grad()
def update_balance(model: nn.Module, groups: Groups | None = None) -> None:
    """End a step: move each balancing bias towards an even load, and start counting anew.

    Call it on every rank after each optimizer step. `groups` defaults to the layers' own.
    """
    balancers = _balancers(model)
    if not balancers:
        return
    world = (groups or balancers[0].groups).world
    if {size_of(one.groups.world) for one in balancers} - {1, size_of(world)}:
        raise ConfigError("the model's layers run on other ranks: pass the groups that they have")
    # Tensor ranks that share tokens count them as often on every expert, which keeps each sign.
    loads = [one.own_load for one in balancers]
    totals = summed(torch.cat(loads), world).split([len(load) for load in loads])
    for balancer, total in zip(balancers, totals, strict=True):
        balancer.finish_step(total)


@contextlib.contextmanager
def not_counting(model: nn.Module) -> Iterator[None]:
    """For a batch that a rank runs only to keep step with the others."""
    balancers = _balancers(model)
    for balancer in balancers:
        balancer.counting = False
    try:
        yield
    finally:
        for balancer in balancers:
            balancer.counting = True
