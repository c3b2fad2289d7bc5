"""Autograd for a transfer that runs in the background, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layers.parallel.dispatch.path import Wait
from moe_layers.parallel.dispatch.traffic import Traffic

Send = Callable[[Sequence[Tensor], Traffic | None], Wait]


class Transfer:
    """Construct it to start sending; `finish` waits, and returns what arrived.

    Args:
        send: Starts to move the tensors.
        send_gradients: Its transpose.
        traffic: Where the forward pass is reported.
        tensors: What moves.
        anyone_needs_grad: Asked once they are on their way. If it says so, this rank takes part in
            backward even if it needs no gradient itself, or the others would wait for it.
    """

    def __init__(
        self,
        send: Send,
        send_gradients: Send,
        traffic: Traffic,
        tensors: Sequence[Tensor],
        anyone_needs_grad: Callable[[], bool] = lambda: False,
    ) -> None:
        self._state = _InFlight(send_gradients)
        self._state.pending = send([tensor.detach() for tensor in tensors], traffic)
        anchor = tensors[0].new_empty(0, requires_grad=anyone_needs_grad())
        self._link = _Start.apply(self._state, anchor, *tensors)

    def finish(self) -> tuple[Tensor, ...]:
        arrived: tuple[Tensor, ...] = _Finish.apply(self._state, self._link)
        return arrived


class _InFlight:
    def __init__(self, send_gradients: Send) -> None:
        self.send_gradients = send_gradients
        self.pending: Wait | None = None

    def wait(self) -> tuple[Tensor, ...]:
        """It lets go of the buffers, since the graph keeps this object."""
        pending, self.pending = self.pending, None
        if pending is None:
            raise RuntimeError("this stage has run already: call each stage of a chunk once")
        return tuple(pending())


# An empty tensor links these two. Backward meets them in the opposite order, so they swap roles
# and it overlaps as well.
class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _InFlight, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.state = state
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.state.wait()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _InFlight, link: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        return state.wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.state.pending = ctx.state.send_gradients([grad.detach() for grad in grads], None)
        return None, grads[0].new_empty(0)
