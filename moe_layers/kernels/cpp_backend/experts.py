"""Allocates for, and calls, `csrc/experts.cpp`. Shapes are as in `kernels/ops/experts.py`."""

from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.cpp_backend.build import has_bf16_library
from moe_layers.kernels.cpp_backend.call import DTYPES, call, require
from moe_layers.kernels.cpp_backend.memory import fresh, recycled
from moe_layers.kernels.cpp_backend.router import sort_choices
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Buffers, Gradients, Wanted, Work

# The order of `Function` in activations.h.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu")

plan = sort_choices


def prepare(device: torch.device) -> None:
    require("experts", device)
    require("router", device)


def _operand_dtype(work: Work) -> torch.dtype:
    """bf16 is multiplied in pairs where the CPU can, and all else in fp32."""
    even = not any(size % 2 for size in work.w_out.shape[1:])
    paired = work.x.dtype == torch.bfloat16 and even and has_bf16_library("experts")
    return torch.bfloat16 if paired else torch.float32


def _run(function: str, work: Work, pre: Tensor | None, *rest: Tensor | int | None) -> None:
    """The arguments up to `rest` are the fields of `Problem`."""
    count, width, hidden = work.w_out.shape
    dtype = _operand_dtype(work)
    activations = recycled(work.x, len(work.plan.choices), hidden, dtype=dtype)
    keys = None if work.keys is None else work.plan.by_row(work.keys)
    call(
        "experts" if dtype == torch.float32 else "experts_bf16", function,
        torch.get_num_threads(), DTYPES.index(work.x.dtype), FUNCTIONS.index(work.function),
        work.gated, len(work.x), width, hidden, count,
        dropout.threshold(work.dropout), 1 / (1 - work.dropout),
        work.x.to(dtype), work.plan.by_row(work.scores), work.w_in, work.b_in, work.w_out,
        work.plan.tokens(), work.plan.offsets, keys, pre, activations,
        *rest,
    )  # fmt: skip


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    y = fresh(work.x)
    pre = recycled(work.x, len(work.plan.choices) if keep else 0, work.w_in.shape[1])
    _run("experts_forward", work, pre if keep else None, y)
    return y, pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted, buffers: Buffers) -> Gradients:
    def target(weight: Tensor, needed: bool, buffer: Buffer | None) -> tuple[Any, int, bool]:
        """The fields of a `WeightGradient`."""
        if not needed:
            return None, 0, False
        tensor, add = buffer or Buffer(recycled(weight), False)
        return tensor, DTYPES.index(tensor.dtype), add

    dtype, grad_x = _operand_dtype(work), fresh(work.x) if wanted.x else None
    grad_scores = work.scores.new_zeros(len(pre))
    grad_b_in = recycled(work.b_in) if wanted.b_in and work.b_in is not None else None
    of_w_in = target(work.w_in, wanted.w_in, buffers.w_in)
    of_w_out = target(work.w_out, wanted.w_out, buffers.w_out)
    _run(
        "experts_backward", work, pre, grad.to(dtype), recycled(pre, dtype=dtype),
        grad_x, grad_scores, grad_b_in, *of_w_in, *of_w_out,
    )  # fmt: skip
    return Gradients(grad_x, work.plan.by_choice(grad_scores), of_w_in[0], grad_b_in, of_w_out[0])
