"""Allocates for, and calls, `csrc/experts.cpp`. Shapes are as in `kernels/ops/experts.py`."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layers.config import GLU
from moe_layers.kernels import dropout
from moe_layers.kernels.cpp_backend import matmuls
from moe_layers.kernels.cpp_backend.build import has_bf16_library
from moe_layers.kernels.cpp_backend.call import DTYPES, call, require
from moe_layers.kernels.cpp_backend.matmuls import Matmul
from moe_layers.kernels.cpp_backend.memory import fresh, recycled
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Buffers, Gradients, Wanted, Work
from moe_layers.kernels.plans.experts import Plan

# The order of `Function` in activations.h.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu")


def activation_fields(function: str, glu: GLU) -> tuple[int, float, float, float]:
    """Those of `Activation` in activations.h."""
    return FUNCTIONS.index(function), glu.clamp or 0.0, glu.offset, glu.sigmoid_slope


def prepare(device: torch.device) -> None:
    require("experts", device)


def plan(experts: Tensor, num_experts: int, max_rows: int | None = None) -> Plan:
    """As `sort_choices`, by a counting sort."""
    count = experts.numel()
    rows = count if max_rows is None else min(count, max_rows)
    choices, offsets = (experts.new_empty(n, dtype=torch.int32) for n in (rows, num_experts + 1))
    flat = experts.long().contiguous()
    call("experts", "experts_sort", flat, count, num_experts, rows, choices, offsets)
    return Plan(choices, offsets, offsets.new_empty(0, experts.shape[1]))


def _operand_dtype(work: Work) -> torch.dtype:
    """bf16 is multiplied in pairs where the CPU can, and all else in fp32."""
    even = not any(size % 2 for size in work.w_out.shape[1:])
    paired = work.x.dtype == torch.bfloat16 and even and has_bf16_library("experts")
    return torch.bfloat16 if paired else torch.float32


def _run(
    function: str,
    work: Work,
    pre: Tensor | None,
    by_torch: Tensor | None,
    *rest: Tensor | int | None,
) -> Tensor:
    """The arguments up to `rest` are the fields of `Problem`. Returns the scaled activations."""
    count, width, hidden = work.w_out.shape
    dtype = _operand_dtype(work)
    activations = recycled(work.x, len(work.plan.choices), hidden, dtype=dtype)
    keys = None if work.keys is None else work.plan.by_row(work.keys)
    call(
        "experts" if dtype == torch.float32 else "experts_bf16", function,
        torch.get_num_threads(), DTYPES.index(work.x.dtype),
        *activation_fields(work.function, work.glu), work.gated, len(work.x), width, hidden, count,
        dropout.threshold(work.dropout), 1 / (1 - work.dropout),
        work.x.to(dtype), work.plan.by_row(work.scores), work.w_in, work.b_in, work.w_out,
        work.plan.tokens(), work.plan.offsets, keys, pre, activations, by_torch,
        *rest,
    )  # fmt: skip
    return activations


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    run = functools.partial(_forward, work, keep)
    return run(matmuls.left_to_torch(work, matmuls.FORWARD, run))


def _forward(work: Work, keep: bool, by_torch: Matmul) -> tuple[Tensor, Tensor]:
    y, rows, first = fresh(work.x), len(work.plan.choices), None
    pre = recycled(work.x, rows if keep else 0, projected := work.w_in.shape[1])
    if Matmul.IN in by_torch:
        first = pre if keep else recycled(work.x, rows, projected)
        matmuls.project(work, work.x, work.w_in.mT, first)
    ours = None if Matmul.OUT in by_torch else y
    activations = _run("experts_forward", work, pre if keep else None, first, ours)
    if Matmul.OUT in by_torch:
        matmuls.project_and_combine(work, activations, work.w_out.mT, y)
    return y, pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted, buffers: Buffers) -> Gradients:
    trial = functools.partial(
        _backward, work, pre, grad, Wanted(True, True, False, True), Buffers()
    )
    by_torch = matmuls.left_to_torch(work, matmuls.BACKWARD, trial)
    # Our own matmuls run within one call, so they cannot be put off.
    for buffer, matmul in zip(buffers, (Matmul.GRAD_W_IN, Matmul.GRAD_W_OUT), strict=True):
        if buffer is not None and buffer.later is not None:
            by_torch |= matmul
    return _backward(work, pre, grad, wanted, buffers, by_torch)


def _backward(
    work: Work, pre: Tensor, grad: Tensor, wanted: Wanted, buffers: Buffers, by_torch: Matmul
) -> Gradients:
    def fields(buffer: Buffer | None, matmul: Matmul) -> tuple[Any, int, bool]:
        """Those of a `WeightGradient`."""
        if buffer is None or matmul in by_torch:
            return None, 0, False
        return buffer.tensor, DTYPES.index(buffer.tensor.dtype), buffer.add

    dtype, grad_x, first = _operand_dtype(work), fresh(work.x) if wanted.x else None, None
    grad_scores, grad_pre = work.scores.new_zeros(len(pre)), recycled(pre, dtype=dtype)
    grad_b_in = recycled(work.b_in) if wanted.b_in and work.b_in is not None else None
    of_w_in = buffers.w_in or Buffer(recycled(work.w_in), False) if wanted.w_in else None
    of_w_out = buffers.w_out or Buffer(recycled(work.w_out), False) if wanted.w_out else None
    if Matmul.GRAD_HIDDEN in by_torch:
        first = recycled(pre, len(pre), work.w_out.shape[2])
        matmuls.project(work, grad.to(pre.dtype), work.w_out, first)
    activations = _run(
        "experts_backward", work, pre, first, grad.to(dtype), grad_pre,
        None if Matmul.GRAD_X in by_torch else grad_x, grad_scores, grad_b_in,
        *fields(of_w_in, Matmul.GRAD_W_IN), *fields(of_w_out, Matmul.GRAD_W_OUT),
    )  # fmt: skip
    if grad_x is not None and Matmul.GRAD_X in by_torch:
        matmuls.project_and_combine(work, grad_pre, work.w_in, grad_x)
    if of_w_in and Matmul.GRAD_W_IN in by_torch:
        of_w_in.fill(functools.partial(matmuls.weight_gradient, work, grad_pre, work.x))
    if of_w_out and Matmul.GRAD_W_OUT in by_torch:
        of_w_out._replace(tensor=of_w_out.tensor.mT).fill(
            functools.partial(matmuls.weight_gradient, work, activations, grad.to(pre.dtype))
        )
    grad_w_in, grad_w_out = (one.tensor if one else None for one in (of_w_in, of_w_out))
    return Gradients(grad_x, work.plan.by_choice(grad_scores), grad_w_in, grad_b_in, grad_w_out)
