"""The kernels have first derivatives in reverse mode. Any other is refused.

torch would take a custom op's missing rule for a derivative of zero.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"moe-layers does not support {what}: its kernels have only first derivatives in reverse "
        "mode. Use `backward()` or `torch.autograd.grad`, once"
    )


def refuse_transforms(tensors: Iterable[Tensor | None]) -> None:
    """Call it before any work. `tensors` are all that a result depends on."""
    if torch._C._are_functorch_transforms_active():
        _refuse("torch.func transforms, such as grad, jvp and vmap")
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
                _refuse("forward-mode derivatives")


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _refuse("second derivatives")


def not_differentiable(gradients: Sequence[Any], sources: Sequence[Tensor | None]) -> Sequence[Any]:
    """Under `create_graph=True`, make `gradients` raise if they are differentiated in turn."""
    if not torch.is_grad_enabled():
        return gradients
    return [None if one is None else _LastDerivative.apply(one, *sources) for one in gradients]


def refuse_create_graph(_grad: Tensor) -> None:
    """A tensor hook, for a result that came through collectives, which record no graph."""
    if torch.is_grad_enabled():
        _refuse("second derivatives (create_graph=True)")
