"""Allocates for, and calls, `csrc/experts.cpp`. Shapes are as in `kernels/experts.py`."""

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.cpp_backend.call import DTYPES, call, require
from moe_layers.kernels.experts import Gradients, Wanted, Work

# The order of `Function` in activations.h.
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu")


def prepare(device: torch.device) -> None:
    require("experts", device)


def _run(function: str, work: Work, pre: Tensor | None, *rest: Tensor | None) -> None:
    """The arguments up to `rest` are the fields of `Problem`."""
    count, width, hidden = work.w_out.shape
    activations = work.scores.new_empty(len(work.scores), hidden)
    call(
        "experts", function,
        torch.get_num_threads(), DTYPES.index(work.x.dtype), _FUNCTIONS.index(work.function),
        work.gated, len(work.x), width, hidden, count,
        dropout.threshold(work.dropout), 1 / (1 - work.dropout),
        work.x.float(), work.scores, work.w_in, work.b_in, work.w_out,
        work.plan.tokens, work.plan.offsets, work.keys, pre, activations,
        *rest,
    )  # fmt: skip


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    y = torch.empty_like(work.x)
    pre = work.x.new_empty(len(work.scores) if keep else 0, work.w_in.shape[1])
    _run("experts_forward", work, pre if keep else None, y)
    return y, pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted) -> Gradients:
    def room(like: Tensor | None, needed: bool) -> Tensor | None:
        return torch.empty_like(like) if needed and like is not None else None

    gradients = Gradients(
        room(work.x, wanted.x),
        torch.zeros_like(work.scores),
        room(work.w_in, wanted.w_in),
        room(work.b_in, wanted.b_in),
        room(work.w_out, wanted.w_out),
    )
    grad_pre = work.scores.new_empty(pre.shape)
    _run("experts_backward", work, pre, grad.float(), grad_pre, *gradients)
    return gradients
