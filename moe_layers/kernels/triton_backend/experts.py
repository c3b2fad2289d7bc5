"""Allocates for, and launches, the experts' kernels. Shapes are as in `kernels/ops/experts.py`.

No count is read back to the host: each grid covers the most tiles that its rows could need.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Buffers, Gradients, Wanted, Work
from moe_layers.kernels.plans.experts import Plan, sort_choices
from moe_layers.kernels.triton_backend import launch
from moe_layers.kernels.triton_backend.device import grouped_gemm, reductions, sorting
from moe_layers.kernels.triton_backend.expert_tiles import (
    GROUPED_MM,
    TMA,
    Problem,
    Tiles,
    candidates,
)
from moe_layers.kernels.triton_backend.launch import aligned, dot_precision, on_device_of, require
from moe_layers.kernels.triton_backend.tuning import choose

_SUM_ROWS, _SUM_COLUMNS, _SCORES_PER_PROGRAM = 16, 128, 512
# The sort compares choices with all experts, this many pairs at a time.
_SORT_PAIRS, _MOST_SORT_LANES, _MOST_SORT_PROGRAMS = 4096, 2048, 256

prepare = require


def plan(experts: Tensor, num_experts: int, max_rows: int | None) -> Plan:
    total, lanes = experts.numel(), max(next_power_of_2(num_experts), 16)
    if total == 0 or lanes > _MOST_SORT_LANES:
        return sort_choices(experts, num_experts, max_rows).with_rows(len(experts))
    block = _SORT_PAIRS // lanes
    programs = cdiv(total, span := cdiv(total, _MOST_SORT_PROGRAMS * block) * block)
    rows = total if max_rows is None else min(total, max_rows)
    shapes = (programs, lanes), (rows,), (num_experts + 1,), experts.shape
    counts, *found = (experts.new_empty(shape, dtype=torch.int32) for shape in shapes)
    experts, sizes = aligned(experts), {"E": num_experts, "LANES": lanes, "BLOCK": block}
    with on_device_of(experts):
        sorting.count_choices[(programs,)](experts, counts, total, span, **sizes, num_warps=8)
        sorting.place_choices[(programs,)](
            experts, counts, *found, total, span, rows, **sizes, num_warps=8
        )
    return Plan(*found)


def forward(work: Work, keep: bool) -> tuple[Tensor, Tensor]:
    work, rows = _aligned(work), len(work.plan.choices)
    _, projected, width = work.w_in.shape
    pre = work.x.new_empty(rows if keep else 0, projected)
    activations = work.x.new_empty(rows, hidden := work.w_out.shape[2])

    def project_in(tiles: Tiles) -> tuple[Tensor, Tensor]:
        _launch_over_rows(
            grouped_gemm.project_in, work, tiles, cdiv(projected, tiles.BLOCK_N),
            work.x, work.w_in, work.b_in, work.scores, work.plan.choices, work.plan.offsets,
            work.keys, pre if keep else activations, activations, int(keep),
            **_activation_arguments(work),
        )  # fmt: skip
        return activations, pre

    with on_device_of(work.x):
        project_in(
            _tiles(work, "project_in", projected, width, f"{work.function}{hidden}", project_in)
        )
        return _project_and_combine(work, activations, work.w_out, True), pre


def backward(work: Work, pre: Tensor, grad: Tensor, wanted: Wanted, buffers: Buffers) -> Gradients:
    work, pre, grad = _aligned(work), aligned(pre), aligned(grad)
    (rows, projected), (_, width, hidden) = pre.shape, work.w_out.shape
    grad_pre, activations = torch.empty_like(pre), pre.new_empty(rows, hidden)

    def activation_gradient(tiles: Tiles) -> tuple[Tensor, ...]:
        score_parts = work.scores.new_empty(rows, across := cdiv(hidden, tiles.BLOCK_N))
        _launch_over_rows(
            grouped_gemm.activation_gradient, work, tiles, across,
            grad, work.w_out, pre, work.scores, work.plan.choices, work.plan.offsets, work.keys,
            grad_pre, activations, score_parts, **_activation_arguments(work),
        )  # fmt: skip
        return _score_gradient(work, score_parts), grad_pre, activations

    with on_device_of(work.x):
        form = f"{work.function}{projected}"
        tiles = _tiles(work, "activation_gradient", hidden, width, form, activation_gradient)
        grad_scores = activation_gradient(tiles)[0]
        return Gradients(
            _project_and_combine(work, grad_pre, work.w_in, False) if wanted.x else None,
            grad_scores,
            _weight_gradient(work, grad_pre, work.x, False, buffers.w_in) if wanted.w_in else None,
            _bias_gradient(work, grad_pre) if wanted.b_in else None,
            _weight_gradient(work, grad, activations, True, buffers.w_out)
            if wanted.w_out
            else None,
        )


def _aligned(work: Work) -> Work:
    names = ("x", "scores", "w_in", "b_in", "w_out", "keys")
    return work._replace(**{name: aligned(getattr(work, name)) for name in names})


def _tiles(
    work: Work, kernel: str, columns: int, depth: int, form: str, run: Callable[[Tiles], Any]
) -> Tiles:
    """The default, or the tuner's choice. Only tuning calls `run`, which returns what it wrote."""
    problem = Problem(kernel, work.x.dtype, len(work.w_in), columns, depth, form)
    return choose(problem, candidates(problem, launch.architecture(), len(work.plan.choices)), run)


def _activation_arguments(work: Work) -> dict[str, Any]:
    return {
        "threshold": dropout.threshold(work.dropout),
        "keep_scale": 1 / (1 - work.dropout),
        "H": work.w_out.shape[2],
        "K": work.scores.shape[1],
        "FUNCTION": work.function,
        "GATED": work.gated,
        "CLAMP": work.glu.clamp,
        "OFFSET": work.glu.offset,
        "SIGMOID_SLOPE": work.glu.sigmoid_slope,
    }


def _launch_over_rows(
    kernel: Any, work: Work, tiles: Tiles, across: int, *arguments: Any, **constants: Any
) -> None:
    rows, (count, width, _) = len(work.plan.choices), work.w_out.shape
    # Each busy expert can end in one partly filled tile.
    programs = min(rows, rows // tiles.BLOCK_M + count) * across
    if tiles.method == TMA:
        programs = min(programs, launch.multiprocessors(work.x.device))
    if programs:
        kernel[(programs,)](
            *arguments, **constants, **tiles.launch_options(),
            D=width, E=count, PRECISION=dot_precision(work.x.dtype),
        )  # fmt: skip


def _project_and_combine(work: Work, source: Tensor, weights: Tensor, transposed: bool) -> Tensor:
    """`weights` is [E, depth, D], or if `transposed`, [E, D, depth]."""
    (tokens, width), (rows, depth), offsets = work.x.shape, source.shape, work.plan.offsets
    if rows == 0:
        return torch.zeros_like(work.x)

    def project(tiles: Tiles) -> Tensor:
        if tiles.method == GROUPED_MM:
            return F.grouped_mm(source, weights.mT if transposed else weights, offs=offsets[1:])
        per_row, across = source.new_empty(rows, width), cdiv(width, tiles.BLOCK_N)
        arguments = (work, tiles, across, source, weights, offsets, per_row)
        constants: dict[str, Any] = {"DEPTH": depth, "TRANSPOSED": transposed}
        if tiles.method == TMA:
            kernel = grouped_gemm.project_out_persistent
            launch.with_descriptors(
                source.device, lambda: _launch_over_rows(kernel, *arguments, rows, **constants)
            )
        else:
            _launch_over_rows(grouped_gemm.project_out, *arguments, **constants)
        return per_row

    def project_and_combine(tiles: Tiles) -> Tensor:
        out = torch.empty_like(work.x)
        reductions.combine[(cdiv(tokens, _SUM_ROWS), cdiv(width, _SUM_COLUMNS))](
            project(tiles), work.plan.rows, out, tokens,
            D=width, K=work.scores.shape[1], BLOCK_M=_SUM_ROWS, BLOCK_N=_SUM_COLUMNS,
        )  # fmt: skip
        return out

    form = "transposed" if transposed else "plain"
    return project_and_combine(_tiles(work, "project_out", width, depth, form, project_and_combine))


def _weight_gradient(
    work: Work, left: Tensor, right: Tensor, gather_left: bool, buffer: Buffer | None
) -> Tensor:
    def delayed(into: Buffer) -> None:
        with on_device_of(left):
            _weight_gradient(work, left, right, gather_left, into)

    if buffer is not None and buffer.later is not None:
        return buffer.fill(delayed)
    count, height, width = len(work.w_in), left.shape[1], right.shape[1]
    if buffer is not None and not launch.is_aligned(buffer.tensor):
        spare = Buffer(buffer.tensor.new_empty(count, height, width), False)
        return buffer.put(_weight_gradient(work, left, right, gather_left, spare))
    out, add, _ = buffer or Buffer(left.new_empty(count, height, width), False)
    if len(work.plan.choices) == 0:
        return out if add else out.zero_()

    def run(tiles: Tiles, target: Tensor, add: bool) -> Tensor:
        programs = count * cdiv(height, tiles.BLOCK_M) * cdiv(width, tiles.BLOCK_N)
        grouped_gemm.weight_gradient[(programs,)](
            left, right, work.plan.choices, work.plan.offsets, target, int(add),
            HEIGHT=height, WIDTH=width, K=work.scores.shape[1], GATHER_LEFT=gather_left,
            PRECISION=dot_precision(left.dtype), **tiles.launch_options(),
        )  # fmt: skip
        return target

    def into_scratch(tiles: Tiles) -> Tensor:
        return run(tiles, torch.empty_like(out), False)

    form = "gather_left" if gather_left else "gather_right"
    return run(_tiles(work, "weight_gradient", width, height, form, into_scratch), out, add)


def _score_gradient(work: Work, parts: Tensor) -> Tensor:
    if len(parts) == 0:
        return torch.zeros_like(work.scores)
    out = torch.empty_like(work.scores)
    reductions.score_gradient[(cdiv(out.numel(), _SCORES_PER_PROGRAM),)](
        parts, work.plan.rows, out, out.numel(), PARTS=parts.shape[1], BLOCK=_SCORES_PER_PROGRAM
    )
    return out


def _bias_gradient(work: Work, per_row: Tensor) -> Tensor:
    count, width = len(work.w_in), per_row.shape[1]
    if len(per_row) == 0:
        return per_row.new_zeros(count, width)
    out = per_row.new_empty(count, width)
    reductions.bias_gradient[(count, cdiv(width, _SUM_COLUMNS))](
        per_row, work.plan.offsets, out, WIDTH=width, BLOCK_M=_SUM_ROWS, BLOCK_N=_SUM_COLUMNS
    )
    return out
