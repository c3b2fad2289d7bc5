"""What a training loop does for the indexers: their two stages, and their loss in a host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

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


def train_indexers_alone(model: nn.Module) -> None:
    """Keep all other weights as they are in this step, under a host's own optimizer.

    Call it between the backward passes and the optimizer's step. Flat and sharded optimizers cannot
    leave a weight out, but one whose gradient has always been zero stays put without weight decay.
    """
    own = {weight for indexer in indexers_in(model) for weight in indexer.parameters()}
    for weight in model.parameters():
        for grad in () if weight in own else (weight.grad, getattr(weight, "main_grad", None)):
            if grad is not None:
                grad.zero_()
    decays: list[tuple[dict[str, Any], float]] = []

    def pause(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if decay := group.get("weight_decay"):
                decays.append((group, decay))
                group["weight_decay"] = 0.0

    def restore(*_: Any) -> None:
        while decays:
            group, decay = decays.pop()
            group["weight_decay"] = decay

    _for_this_step(
        register_optimizer_step_pre_hook(pause), register_optimizer_step_post_hook(restore)
    )


def advance_indexers_if_updated(model: nn.Module) -> None:
    """`advance_indexers`, once an optimizer takes the coming step. After an overflow, none does."""

    def advance(*_: Any) -> None:
        if pending:
            advance_indexers(pending.pop())

    pending = [model]
    _for_this_step(register_optimizer_step_post_hook(advance))


def _for_this_step(*hooks: RemovableHandle) -> None:
    """A step may take several optimizers. It is surely over when a module runs again."""

    def end(*_: Any) -> None:
        for hook in (*hooks, own):
            hook.remove()

    own = register_module_forward_pre_hook(end)
