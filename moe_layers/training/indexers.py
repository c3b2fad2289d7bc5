"""What a training loop does for the indexers: their two stages, and their loss in a host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from moe_layers.attention.selection.indexer import Indexer


def indexers_in(model: nn.Module) -> list[Indexer]:
    return [module for module in model.modules() if isinstance(module, Indexer)]


def advance_indexers(model: nn.Module) -> None:
    """End a step: every `Indexer` in `model` counts it, and saves that count.

    Call it after each optimizer step. Once an indexer has trained for its `dense_steps`, its
    `is_dense` turns False and its attention sparse.
    """
    for indexer in indexers_in(model):
        indexer.set_step(indexer.steps_taken + 1)


class AttachLoss(torch.autograd.Function):
    """For layers that return only activations: backward gives `loss` the gradient `weight(1)`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, loss: Tensor, weight: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.one, ctx.weight = torch.ones_like(loss), weight
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.weight(ctx.one), None


class DenseStage:
    """Keeps all weights but the indexers' as they are, under a host's own optimizer.

    Flat and sharded optimizers cannot leave a weight out. But a weight whose gradient has always
    been zero stays where it is, once weight decay is off.
    """

    def __init__(self) -> None:
        self._hooks: list[Any] = []
        self._decays: list[tuple[dict[str, Any], float]] = []

    def hold(self, model: nn.Module) -> None:
        """Call it between the backward passes and the optimizer's step; `release` follows."""
        own = {weight for indexer in indexers_in(model) for weight in indexer.parameters()}
        for weight in model.parameters():
            for grad in () if weight in own else (weight.grad, getattr(weight, "main_grad", None)):
                if grad is not None:
                    grad.zero_()
        self._hooks = self._hooks or [
            register_optimizer_step_pre_hook(self._pause_decay),
            register_optimizer_step_post_hook(self._restore_decay),
        ]

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _pause_decay(self, optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if decay := group.get("weight_decay"):
                self._decays.append((group, decay))
                group["weight_decay"] = 0.0

    def _restore_decay(self, *_: Any) -> None:
        while self._decays:
            group, group["weight_decay"] = self._decays.pop()
