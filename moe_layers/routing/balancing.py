"""Balancing that looks at a whole step: the bias of DeepSeek-V3, and the global batch's load."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from moe_layers.config import MoEConfig
from moe_layers.kernels.exporting import exporting
from moe_layers.parallel.groups import Groups
from moe_layers.parallel.shared_tokens import summed

_CALLS_BEFORE_WARNING = 1024
_CALLS_IN_FLIGHT = 256  # forward passes that may still wait for their backward


@torch.library.custom_op("moe_layers::is_first_pass", mutates_args=())
def _is_first_pass(like: Tensor) -> Tensor:
    """False during recomputation. It is an op so that a compiled graph asks anew each time."""
    return like.new_full((1,), torch._C._current_graph_task_id() == -1, dtype=torch.bool)


_is_first_pass.register_fake(lambda like: like.new_empty(1, dtype=torch.bool))


class Balancing(nn.Module):
    """The counts are not buffers, or `DistributedDataParallel` would give all ranks rank 0's."""

    bias: Tensor | None

    def __init__(self, config: MoEConfig, groups: Groups, device: Any) -> None:
        super().__init__()
        self.groups, self._config = groups, config
        zeros = torch.zeros(config.num_experts, device=device, dtype=torch.float32)
        self.register_buffer("bias", zeros if config.routing.balancing_bias else None)
        self.counting = True
        self._start_step(zeros.device)

    def _start_step(self, device: torch.device) -> None:
        count = self._config.num_experts
        remembered = _CALLS_IN_FLIGHT if self._config.losses.global_batch else 0
        with torch.inference_mode(False):
            self.own_load = torch.zeros(count, device=device, dtype=torch.long)
            self._global_load = self.own_load.clone()
            # For each call: what tells it from the others, and the global load that it saw.
            self._marks = torch.full((remembered, count), -1, device=device, dtype=torch.float32)
            self._seen = self.own_load.repeat(remembered, 1)
            self._next = self.own_load.new_zeros(1)
        self._calls = 0

    def reset(self) -> None:
        self._start_step(self.own_load.device)
        if self.bias is not None:
            self.bias.zero_()

    def count(self, demand: Tensor) -> None:
        if not self.training or exporting():
            return
        if self.own_load.device != demand.device:  # `assign=True` has moved the weights alone
            self._start_step(demand.device)
        if self.counting and torch.compiler.is_compiling():
            self.own_load.add_(demand * _is_first_pass(demand))
        elif self.counting:  # one operation, since selective checkpointing may cache any other
            self.own_load.add_(demand, alpha=int(torch._C._current_graph_task_id() == -1))
        if not torch.compiler.is_compiling():
            self._calls += 1
            if self._calls == _CALLS_BEFORE_WARNING:
                warnings.warn(
                    f"moe-layers: {self._calls} calls without update_balance(model, groups): the "
                    "balancing bias and the global-batch loss need it after each optimizer step",
                    stacklevel=1,
                )

    def load_so_far(self, load: Tensor, mean_probs: Tensor) -> Tensor:
        """Of the step's microbatches up to this one, on all data-parallel ranks.

        Later ones may have run before this one is recomputed. It is then known by `mean_probs`.
        """
        if not self.training or exporting():
            return load
        if torch.compiler.is_compiling():
            return self._remembered(load, mean_probs)
        with _disable_current_modes():  # selective checkpointing would replay the first pass
            return self._remembered(load, mean_probs)

    def _remembered(self, load: Tensor, mean_probs: Tensor) -> Tensor:
        first, mark = _is_first_pass(load), mean_probs.detach().float()
        self._global_load.add_(summed(load * self.counting, self.groups.data) * first)
        earlier = (self._marks - mark).abs().sum(1).argmin(0, keepdim=True)
        slot = torch.where(first, self._next % _CALLS_IN_FLIGHT, earlier)
        seen = torch.where(first, self._global_load, self._seen[slot])
        self._seen.index_copy_(0, slot, seen)
        self._marks.index_copy_(0, slot, mark[None])
        self._next.add_(first)
        return seen[0]

    def finish_step(self, load: Tensor, moves_bias: bool = True) -> None:
        """`load` is the sum of `own_load` over the ranks."""
        if self.bias is not None and moves_bias:
            towards_the_mean = (load.sum() - len(load) * load).sign().float()
            self.bias += self._config.routing.balancing_rate * towards_the_mean
        for counts in (self.own_load, self._global_load, self._next):
            counts.zero_()
        self._marks.fill_(-1)
        self._calls = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to a device, but not to a dtype: in bf16, 1 + 0.001 is 1."""

        def moved(state: Tensor) -> Tensor:
            changed = fn(state)
            return changed if changed.dtype == state.dtype else state.to(changed.device)

        if (device := fn(self.own_load).device) != self.own_load.device:
            self._start_step(device)
        super()._apply(moved, recurse)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.bias is not None:  # `assign=True` brings the checkpoint's dtype
            self.bias = self.bias.float()
