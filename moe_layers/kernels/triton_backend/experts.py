"""Allocates for, and launches, the experts' kernels. Shapes are as in `kernels/experts.py`.

No count is read back to the host: each grid covers the most tiles that its rows could need.
"""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels import dropout
from moe_layers.kernels.experts import Gradients, Wanted, Work
from moe_layers.kernels.triton_backend import expert_kernels as kernels
from moe_layers.kernels.triton_backend.expert_tiles import Tiles, tiles_for
from moe_layers.kernels.triton_backend.launch import dot_precision, on_device_of, require

_SUM_ROWS, _SUM_COLUMNS = 16, 128

prepare = require


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    plan, rows, hidden = work.plan, len(work.scores), work.w_out.shape[2]
    pre = work.x.new_empty(rows if keep else 0, work.w_in.shape[1])
    activations = work.x.new_empty(rows, hidden)
    tiles = tiles_for("project_in", work.x.dtype)
    across = cdiv(hidden, tiles.BLOCK_N // 2 if work.gated else tiles.BLOCK_N)
    with on_device_of(work.x):
        _launch_over_rows(
            kernels.project_in, work, tiles, across,
            work.x, work.w_in, work.b_in, work.scores, plan.tokens, plan.offsets, work.keys,
            pre if keep else None, activations, **_activation_arguments(work),
        )  # fmt: skip
        return _project_and_combine(work, activations, work.w_out.mT), pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted) -> Gradients:
    plan, rows, hidden = work.plan, len(work.scores), work.w_out.shape[2]
    tiles = tiles_for("pull_back", work.x.dtype)
    across = cdiv(hidden, tiles.BLOCK_N)
    grad_pre, activations = torch.empty_like(pre), pre.new_empty(rows, hidden)
    score_parts = work.scores.new_zeros(rows, across)
    with on_device_of(work.x):
        _launch_over_rows(
            kernels.pull_back, work, tiles, across,
            grad, work.w_out, pre, work.scores, plan.tokens, plan.offsets, work.keys,
            grad_pre, activations, score_parts, **_activation_arguments(work),
        )  # fmt: skip
        return Gradients(
            _project_and_combine(work, grad_pre, work.w_in) if wanted.x else None,
            score_parts.sum(1),
            _sum_outer_products(work, grad_pre, work.x, False) if wanted.w_in else None,
            _sum_rows(work, grad_pre) if wanted.b_in else None,
            _sum_outer_products(work, grad, activations, True) if wanted.w_out else None,
        )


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
    (tokens, width), tiles = work.x.shape, tiles_for("project_out", work.x.dtype)
    if len(source) == 0:
        return torch.zeros_like(work.x)
    per_row, out = source.new_empty(len(source), width), torch.empty_like(work.x)
    _launch_over_rows(
        kernels.project_out, work, tiles, cdiv(width, tiles.BLOCK_N),
        source, weights, work.plan.offsets, per_row,
        DEPTH=weights.shape[1], DEPTH_STRIDE=weights.stride(1), COLUMN_STRIDE=weights.stride(2),
    )  # fmt: skip
    kernels.combine[(cdiv(tokens, _SUM_ROWS), cdiv(width, _SUM_COLUMNS))](
        per_row, work.plan.rows, out, tokens,
        D=width, K=work.plan.rows.shape[1], BLOCK_M=_SUM_ROWS, BLOCK_N=_SUM_COLUMNS,
    )  # fmt: skip
    return out


def _sum_outer_products(work: Work, left: Tensor, right: Tensor, gather_left: bool) -> Tensor:
    count, height, width = len(work.w_in), left.shape[1], right.shape[1]
    if len(work.scores) == 0:
        return left.new_zeros(count, height, width)
    out, tiles = left.new_empty(count, height, width), tiles_for("sum_outer_products", left.dtype)
    kernels.sum_outer_products[(count * cdiv(height, tiles.BLOCK_M) * cdiv(width, tiles.BLOCK_N),)](
        left, right, work.plan.tokens, work.plan.offsets, out, **tiles._asdict(),
        HEIGHT=height, WIDTH=width, GATHER_LEFT=gather_left, PRECISION=dot_precision(left.dtype),
    )  # fmt: skip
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
