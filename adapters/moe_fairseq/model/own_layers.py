"""Reports of the `MoE` layers in a user's own model, whatever calls them.

Forward hooks publish them. But reentrant activation checkpointing, which is fairseq's kind, runs a
layer without a graph, so the losses in its report have no gradient. They get theirs when the layer
is recomputed.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from moe_fairseq.model import reports
from moe_fairseq.model.reports import Reports, RouterReport
from moe_layers import MoE, MoEOutput
from moe_layers.options import ConfigError

LayerLoss = Callable[[MoE, RouterReport], Tensor]

_routers_called: ContextVar[set[Any] | None] = ContextVar("moe_routers", default=None)
# During a backward pass, which on a GPU has its own thread: each layer's loss and its gradient.
_awaited: dict[MoE, tuple[LayerLoss, Tensor]] = {}


@contextlib.contextmanager
def collecting(layers: list[MoE], has_loss: Callable[[MoE], bool]) -> Iterator[Reports]:
    """Collect the reports of a model's layers, be they in our architectures or anywhere else.

    Args:
        layers: All of the model's. Others that run, such as a teacher's, are left out.
        has_loss: Whether any of a layer's losses has a weight.

    Yields:
        A list that has an entry for each call once the context has ended.

    Raises:
        ConfigError: A layer with a loss was run in a way that passes its hooks by.
    """
    for layer in layers:
        if not reports.has_publisher(layer):
            reports.set_has_publisher(layer)
            layer.register_forward_hook(_after_forward)
            layer.router.register_forward_hook(_note_router)
    _awaited.clear()  # a backward pass may have run out of memory
    token = _routers_called.set(called := set[Any]())
    try:
        with reports.collecting() as collected:
            yield collected
    finally:
        _routers_called.reset(token)
    collected[:] = [(layer, report) for layer, report in collected if layer in layers]
    heard = {layer for layer, _ in collected}
    if any(layer.router in called and layer not in heard and has_loss(layer) for layer in layers):
        raise ConfigError(
            "the model runs an MoE layer by `layer.forward(x)` or `layer.start(x)`, so the "
            "criterion would miss its balance loss: call `layer(x)`"
        )


def backpropagate_when_recomputed(
    total: Tensor, collected: Reports, loss_of: LayerLoss, weight: Tensor | float
) -> None:
    """Give the losses that were computed without a graph their gradient, in `total`'s backward.

    Args:
        total: The criterion's loss, of any shape.
        collected: From `collecting`.
        loss_of: Gives the scalar that one call of a layer adds to the loss.
        weight: The factor with which those scalars enter each element of `total`.
    """
    layers = [layer for layer, report in collected if not report.balance_loss.requires_grad]

    def before_backward(gradient: Tensor) -> None:
        # It holds the fp16 loss scale, and is 0 for a dummy batch.
        _awaited.update(dict.fromkeys(layers, (loss_of, gradient.sum() * weight)))
        torch.autograd.Variable._execution_engine.queue_callback(_awaited.clear)

    if layers and total.requires_grad:
        total.register_hook(before_backward)


def _note_router(router: Any, *_: Any) -> None:
    # Reading the variable would cut a compiled layer's graph in two.
    if not torch.compiler.is_compiling() and (called := _routers_called.get()) is not None:
        called.add(router)


def _after_forward(layer: Any, _: Any, outputs: Any) -> Any:
    out = MoEOutput(*outputs)  # fairseq's checkpoint_wrapper around the layer gives a plain tuple
    if reports.is_collecting():
        reports.publish(layer, RouterReport.of(layer, out))
        return None
    return None if (carrying := with_awaited_loss(layer, out)) is out else carrying


def with_awaited_loss(layer: MoE, out: MoEOutput) -> MoEOutput:
    """`out`, which `layer` returned. If it is being recomputed, its losses get their gradient."""
    if layer not in _awaited or not out.aux_loss.requires_grad:
        return out
    loss_of, gradient = _awaited[layer]
    loss = loss_of(layer, RouterReport.of(layer, out))
    return out._replace(hidden=_CarryLoss.apply(out.hidden, loss, gradient.to(loss)))


class _CarryLoss(torch.autograd.Function):
    """Returns `hidden`. Backward through it also gives `loss` the gradient `gradient`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return hidden.clone()  # the caller may add to it in place

    @staticmethod
    def backward(ctx: Any, of_hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        return of_hidden, ctx.gradient, None
