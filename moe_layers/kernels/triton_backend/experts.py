"""Allocates for, and launches, the experts' kernels. Shapes are as in `kernels/experts.py`.

No count is read back to the host: each grid covers the most tiles that its rows could need.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.experts import Gradients, Wanted, Work
from moe_layers.kernels.triton_backend import expert_kernels as kernels
from moe_layers.kernels.triton_backend import launch
from moe_layers.kernels.triton_backend.expert_tiles import Tiles, candidates
from moe_layers.kernels.triton_backend.launch import dot_precision, on_device_of, require
from moe_layers.kernels.triton_backend.tuning import run_tuned

_SUM_ROWS, _SUM_COLUMNS = 16, 128

prepare = require


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    plan, rows, (_, projected, _) = work.plan, len(work.scores), work.w_in.shape
    pre = work.x.new_empty(rows if keep else 0, projected)
    activations = work.x.new_empty(rows, work.w_out.shape[2])

    def project_in(tiles: Tiles) -> tuple[Tensor, Tensor]:
        _launch_over_rows(
            kernels.project_in, work, tiles, cdiv(projected, tiles.BLOCK_N),
            work.x, work.w_in, work.b_in, work.scores, plan.tokens, plan.offsets, work.keys,
            pre if keep else None, activations, **_activation_arguments(work),
        )  # fmt: skip
        return pre, activations

    with on_device_of(work.x):
        _tuned("project_in", work, projected, project_in, work.x.shape[1], work.function)
        return _project_and_combine(work, activations, work.w_out.mT), pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted) -> Gradients:
    plan, rows, hidden = work.plan, len(work.scores), work.w_out.shape[2]
    grad_pre, activations = torch.empty_like(pre), pre.new_empty(rows, hidden)

    def pull_back(tiles: Tiles) -> tuple[Tensor, ...]:
        score_parts = work.scores.new_zeros(rows, across := cdiv(hidden, tiles.BLOCK_N))
        _launch_over_rows(
            kernels.pull_back, work, tiles, across,
            grad, work.w_out, pre, work.scores, plan.tokens, plan.offsets, work.keys,
            grad_pre, activations, score_parts, **_activation_arguments(work),
        )  # fmt: skip
        return score_parts.sum(1), grad_pre, activations

    with on_device_of(work.x):
        grad_scores = _tuned("pull_back", work, hidden, pull_back, grad.shape[1], work.function)[0]
        return Gradients(
            _project_and_combine(work, grad_pre, work.w_in) if wanted.x else None,
            grad_scores,
            _sum_outer_products(work, grad_pre, work.x, False) if wanted.w_in else None,
            _sum_rows(work, grad_pre) if wanted.b_in else None,
            _sum_outer_products(work, grad, activations, True) if wanted.w_out else None,
        )


def _tuned(kernel: str, work: Work, columns: int, run: Callable[[Tiles], Any], *more: Any) -> Any:
    """`more` tells this problem from the kernel's others with as many columns."""
    dtype, count = work.x.dtype, len(work.w_in)
    rows, aligned = len(work.scores) // count, not any(size % 16 for size in work.w_out.shape[1:])
    suitable = candidates(kernel, launch.architecture(), dtype, columns, rows, aligned)
    return run_tuned((kernel, dtype, count, work.gated, columns, *more), suitable, run)


def _activation_arguments(work: Work) -> dict[str, Any]:
    return {
        "threshold": dropout.threshold(work.dropout),
        "keep_scale": 1 / (1 - work.dropout),
        "H": work.w_out.shape[2],
        "FUNCTION": work.function,
        "GATED": work.gated,
    }


def _launch_over_rows(
    kernel: Any, work: Work, tiles: Tiles, across: int, *arguments: Any, **constants: Any
) -> None:
    rows, (count, width, _) = len(work.scores), work.w_out.shape
    # Each busy expert can end in one partly filled tile.
    if down := min(rows, rows // tiles.BLOCK_M + count):
        kernel[(down * across,)](
            *arguments, **constants, **tiles._asdict(),
            D=width, E=count, E_PADDED=next_power_of_2(count),
            PRECISION=dot_precision(work.x.dtype),
        )  # fmt: skip


def _project_and_combine(work: Work, source: Tensor, weights: Tensor) -> Tensor:
    """`weights` is an [E, depth, D] view."""
    (tokens, width), (_, depth_stride, column_stride) = work.x.shape, weights.stride()
    if len(source) == 0:
        return torch.zeros_like(work.x)
    per_row, out = source.new_empty(len(source), width), torch.empty_like(work.x)

    def project_out(tiles: Tiles) -> Tensor:
        _launch_over_rows(
            kernels.project_out, work, tiles, cdiv(width, tiles.BLOCK_N),
            source, weights, work.plan.offsets, per_row,
            DEPTH=weights.shape[1], DEPTH_STRIDE=depth_stride, COLUMN_STRIDE=column_stride,
        )  # fmt: skip
        return per_row

    _tuned("project_out", work, width, project_out, weights.shape[1], depth_stride)
    kernels.combine[(cdiv(tokens, _SUM_ROWS), cdiv(width, _SUM_COLUMNS))](
        per_row, work.plan.rows, out, tokens,
        D=width, K=work.plan.rows.shape[1], BLOCK_M=_SUM_ROWS, BLOCK_N=_SUM_COLUMNS,
    )  # fmt: skip
    return out


def _sum_outer_products(work: Work, left: Tensor, right: Tensor, gather_left: bool) -> Tensor:
    count, height, width = len(work.w_in), left.shape[1], right.shape[1]
    if len(work.scores) == 0:
        return left.new_zeros(count, height, width)
    out = left.new_empty(count, height, width)

    def run(tiles: Tiles) -> Tensor:
        programs = count * cdiv(height, tiles.BLOCK_M) * cdiv(width, tiles.BLOCK_N)
        kernels.sum_outer_products[(programs,)](
            left, right, work.plan.tokens, work.plan.offsets, out, **tiles._asdict(),
            HEIGHT=height, WIDTH=width, GATHER_LEFT=gather_left,
            PRECISION=dot_precision(left.dtype),
        )  # fmt: skip
        return out

    _tuned("sum_outer_products", work, width, run, height, gather_left)
    return out


def _sum_rows(work: Work, per_row: Tensor) -> Tensor:
    count, width = len(work.w_in), per_row.shape[1]
    if len(per_row) == 0:
        return per_row.new_zeros(count, width)
    out = per_row.new_empty(count, width)
    kernels.sum_rows[(count, cdiv(width, _SUM_COLUMNS))](
        per_row, work.plan.offsets, out, WIDTH=width, BLOCK_M=_SUM_ROWS, BLOCK_N=_SUM_COLUMNS
    )
    return out
