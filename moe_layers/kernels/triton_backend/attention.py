"""Launches the attention's kernels. Shapes are as in `kernels/ops/attention/work.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention.work import PlanFor, Upstream, Work, key_gradients
from moe_layers.kernels.plans.schedule import Schedule
from moe_layers.kernels.triton_backend import launch
from moe_layers.kernels.triton_backend.device import attention as kernels
from moe_layers.kernels.triton_backend.launch import dot_precision, on_device_of, require
from moe_layers.kernels.triton_backend.tuning import run_tuned

prepare, empty = require, Tensor.new_empty

# KiB of shared memory that a program may have. Other GPUs have 99.
_SHARED = {80: 163, 90: 227, 100: 227}


class Tiles(NamedTuple):
    OWNED: int
    VISITED: int
    num_warps: int
    num_stages: int
    maxnreg: int = 255


def padded(width: int) -> int:
    return int(max(next_power_of_2(width), 16))


def row_bytes_of(work: Work) -> int:
    return padded(max(work.q.shape[3], work.v.shape[3])) * work.q.element_size()


def _candidates(work: Work, backward: bool) -> list[Tiles]:
    """The tests compile each, and check that it fits its GPU. None has been timed on a GPU."""
    row_bytes, architecture = row_bytes_of(work), launch.architecture()
    owned = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    roomy = 256 if architecture in (90, 100) else 128  # the others hold their operands in registers
    is_small = work.block < 64 and architecture in (90, 100)  # `wgmma` needs 64 on one side
    visited = (
        64 if row_bytes <= roomy and (is_small or not backward) else 32 if row_bytes <= 256 else 16
    )
    warps = 8 if work.q.element_size() == 4 or row_bytes > (roomy if backward else 256) else 4
    if (work.bias is not None or work.keys is not None or work.softcap) and not is_small:
        # Each needs a tile of its own.
        visited, warps = max(visited // 2, 16), 8 if backward and row_bytes > 128 else warps
    if work.q.element_size() == 4:
        owned, visited = min(owned, 32), 16
    first = Tiles(owned, visited, warps, 3 if row_bytes <= roomy else 2 if row_bytes <= 512 else 1)
    others = [
        first._replace(VISITED=64 if visited < 64 else 32),
        first._replace(num_stages=first.num_stages + 1),
        first._replace(OWNED=128, VISITED=64, num_warps=8),
    ]
    found = [first, *others] if work.q.element_size() == 2 and row_bytes <= 256 else [first]
    within = (
        one._replace(OWNED=min(one.OWNED, work.block))
        for one in found
        if one is first or _kibibytes(one, row_bytes, work) <= _SHARED.get(architecture, 99)
    )
    return list(dict.fromkeys(within))


def _kibibytes(tiles: Tiles, row_bytes: int, work: Work) -> float:
    """An estimate from above: two operands on either side, and a bias, in each stage."""
    bias = 0 if work.bias is None else 4 * tiles.OWNED * tiles.VISITED
    staged = tiles.num_stages * (2 * tiles.VISITED * row_bytes + bias)
    return (staged + 2 * tiles.OWNED * row_bytes) / 1024


def projections(work: Work) -> list[Any]:
    """The arguments with which the kernels begin."""
    return [field for x in (work.q, work.k, work.v) for field in (x, *x.stride()[:3])]


def score_arguments(work: Work) -> tuple[Any, ...]:
    rate = work.dropout
    return float(work.scale), work.softcap or None, dropout.threshold(rate), 1 / (1 - rate)


def constants(work: Work) -> dict[str, Any]:
    dim, width = work.q.shape[3], work.v.shape[3]
    return {
        "DIM": dim, "DIM_PADDED": padded(dim), "WIDTH": width, "WIDTH_PADDED": padded(width),
        "CAUSAL": work.causal, "PRECISION": dot_precision(work.q.dtype),
        "FOLDED": work.bias is None and not work.softcap and work.scale > 0,
    }  # fmt: skip


def _first_run_of_tokens(padding: Tensor) -> Tensor:
    """int32 [batch, 2]: a range without padding, where the kernels need not read the mask."""
    before = (~padding).cumsum(1) == 0
    until = (padding & ~before).cumsum(1) == 0
    return torch.stack([before.sum(1), until.sum(1)], 1).int()


def _launch(kernel: Any, work: Work, plan: Schedule, *rest: Tensor | None) -> None:
    (_, heads, queries, dim), bias, padding = work.q.shape, work.bias, work.padding
    clear = None if padding is None else _first_run_of_tokens(padding)

    def run(tiles: Tiles) -> tuple[Tensor | None, ...]:
        kernel[(len(plan.tasks) * (work.block // tiles.OWNED),)](
            *projections(work), bias, *((0,) * 4 if bias is None else bias.stride()),
            padding, clear, work.keys, plan.tasks, plan.blocks,
            heads, heads // work.k.shape[1], queries, work.k.shape[2],
            work.window or None, work.first_tokens, *score_arguments(work), *rest,
            BLOCK=work.block, **constants(work), **tiles._asdict(),
        )  # fmt: skip
        return rest[-2:]  # what it wrote, for the tuner to compare

    results = sum(tensor is not None for tensor in rest)  # tells the three passes apart
    sizes = dim, work.v.shape[3], work.block
    problem = ("attention", results, work.q.dtype, *sizes, bias is not None)
    with on_device_of(work.q):
        run_tuned(problem, _candidates(work, kernel is kernels.attend_backward), run)


def row_dots(upstream: Upstream) -> Tensor:
    found, width = upstream.lse.new_empty(upstream.out.shape[:3]), upstream.out.shape[3]
    rows = 4096 // padded(width)
    with on_device_of(found):
        kernels.row_dots[(cdiv(found.numel(), rows),)](
            upstream.grad, upstream.out, found, found.numel(), width, padded(width), rows
        )
    return found


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    _launch(kernels.attend, work, plan, out, lse)


def backward(
    work: Work, plan_for: PlanFor, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    given, by_keys = (upstream.grad, upstream.lse, row_dots(upstream)), plan_for(True)
    _launch(kernels.attend_backward, work, plan_for(False), *given, grad_q, None)
    return key_gradients(
        work, by_keys, lambda *flat: _launch(kernels.attend_backward, work, by_keys, *given, *flat)
    )
