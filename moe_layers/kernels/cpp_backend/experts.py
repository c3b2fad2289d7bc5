"""Allocates for, and calls, `csrc/experts.cpp`. Shapes are as in `kernels/experts.py`."""

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.cpp_backend.build import has_bf16_library
from moe_layers.kernels.cpp_backend.call import DTYPES, call, require
from moe_layers.kernels.cpp_backend.memory import fresh, recycled
from moe_layers.kernels.ops.experts import Gradients, Wanted, Work

# The order of `Function` in activations.h.
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu")


def prepare(device: torch.device) -> None:
    require("experts", device)


def _operand_dtype(work: Work) -> torch.dtype:
    """bf16 is multiplied in pairs where the CPU can, and all else in fp32."""
    even = not any(size % 2 for size in work.w_out.shape[1:])
    paired = work.x.dtype == torch.bfloat16 and even and has_bf16_library("experts")
    return torch.bfloat16 if paired else torch.float32


def _run(function: str, work: Work, pre: Tensor | None, *rest: Tensor | None) -> None:
    """The arguments up to `rest` are the fields of `Problem`."""
    count, width, hidden = work.w_out.shape
    dtype = _operand_dtype(work)
    activations = recycled(work.x, len(work.scores), hidden, dtype=dtype)
    call(
        "experts" if dtype == torch.float32 else "experts_bf16", function,
        torch.get_num_threads(), DTYPES.index(work.x.dtype), _FUNCTIONS.index(work.function),
        work.gated, len(work.x), width, hidden, count,
        dropout.threshold(work.dropout), 1 / (1 - work.dropout),
        work.x.to(dtype), work.scores, work.w_in, work.b_in, work.w_out,
        work.plan.tokens, work.plan.offsets, work.keys, pre, activations,
        *rest,
    )  # fmt: skip


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    y = fresh(work.x)
    pre = recycled(work.x, len(work.scores) if keep else 0, work.w_in.shape[1])
    _run("experts_forward", work, pre if keep else None, y)
    return y, pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted) -> Gradients:
    def room(like: Tensor | None, needed: bool) -> Tensor | None:
        return recycled(like) if needed and like is not None else None

    gradients = Gradients(
        fresh(work.x) if wanted.x else None,
        torch.zeros_like(work.scores),
        room(work.w_in, wanted.w_in),
        room(work.b_in, wanted.b_in),
        room(work.w_out, wanted.w_out),
    )
    dtype = _operand_dtype(work)
    grad_pre = recycled(pre, dtype=dtype)
    _run("experts_backward", work, pre, grad.to(dtype), grad_pre, *gradients)
    return gradients
