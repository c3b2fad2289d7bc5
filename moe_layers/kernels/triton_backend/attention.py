"""Launches the attention's kernels. Shapes are as in `kernels/ops/attention.py`."""

from typing import Any, NamedTuple

from torch import Tensor
from triton import next_power_of_2

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention import Upstream, Work
from moe_layers.kernels.plans.schedule import Schedule
from moe_layers.kernels.triton_backend import launch
from moe_layers.kernels.triton_backend.device import attention as kernels
from moe_layers.kernels.triton_backend.launch import dot_precision, on_device_of, require
from moe_layers.kernels.triton_backend.tuning import run_tuned

prepare = require


# KiB of shared memory that a program may have. Other GPUs have 99.
_SHARED = {80: 163, 90: 227, 100: 227}


class Tiles(NamedTuple):
    OWNED: int
    VISITED: int
    num_warps: int
    num_stages: int
    maxnreg: int = 255


def _candidates(work: Work, padded_dim: int, backward: bool) -> list[Tiles]:
    """The tests compile each, and check that it fits its GPU. None has been timed on a GPU."""
    row_bytes, architecture = padded_dim * work.q.element_size(), launch.architecture()
    owned = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    roomy = 256 if architecture in (90, 100) else 128  # the others hold their operands in registers
    visited = 64 if row_bytes <= roomy and not backward else 32 if row_bytes <= 256 else 16
    warps = 8 if work.q.element_size() == 4 or row_bytes > (roomy if backward else 256) else 4
    if work.bias is not None or work.keys is not None:  # each needs a tile of its own
        visited, warps = max(visited // 2, 16), 8 if backward and row_bytes > 128 else warps
    if work.q.element_size() == 4:
        owned, visited = min(owned, 32), 16
    first = Tiles(owned, visited, warps, 3 if row_bytes <= 128 else 2 if row_bytes <= 512 else 1)
    others = [
        first._replace(VISITED=64 if visited < 64 else 32),
        first._replace(num_stages=first.num_stages + 1),
        first._replace(OWNED=128, VISITED=64, num_warps=8),
    ]
    found = [first, *others] if work.q.element_size() == 2 and row_bytes <= 256 else [first]
    within = (
        one._replace(OWNED=min(one.OWNED, work.block), VISITED=min(one.VISITED, work.block))
        for one in found
        if one is first or _kibibytes(one, row_bytes, work) <= _SHARED.get(architecture, 99)
    )
    return list(dict.fromkeys(within))


def _kibibytes(tiles: Tiles, row_bytes: int, work: Work) -> float:
    """An estimate from above: two operands on either side, and a bias, in each stage."""
    bias = 0 if work.bias is None else 4 * tiles.OWNED * tiles.VISITED
    staged = tiles.num_stages * (2 * tiles.VISITED * row_bytes + bias)
    return (staged + 2 * tiles.OWNED * row_bytes) / 1024


def _launch(kernel: Any, work: Work, plan: Schedule, *rest: Tensor | None) -> None:
    q, k, v, bias = work.q, work.k, work.v, work.bias
    _, heads, queries, dim = q.shape
    padded_dim, backward = max(next_power_of_2(dim), 16), kernel is kernels.attend_backward

    def run(tiles: Tiles) -> tuple[Tensor | None, ...]:
        kernel[(len(plan.tasks) * (work.block // tiles.OWNED),)](
            q, *q.stride()[:3], k, *k.stride()[:3], v, *v.stride()[:3],
            bias, *((0,) * 4 if bias is None else bias.stride()),
            work.padding, work.keys, plan.tasks, plan.blocks,
            heads, heads // k.shape[1], queries, k.shape[2],
            work.scale, dropout.threshold(work.dropout), 1 / (1 - work.dropout), *rest,
            DIM=dim, DIM_PADDED=padded_dim, BLOCK=work.block, CAUSAL=work.causal,
            PRECISION=dot_precision(q.dtype), **tiles._asdict(),
        )  # fmt: skip
        return rest[-2:]  # what it wrote, for the tuner to compare

    results = sum(tensor is not None for tensor in rest)  # tells the three passes apart
    problem = ("attention", results, q.dtype, dim, work.block, bias is not None)
    with on_device_of(q):
        run_tuned(problem, _candidates(work, padded_dim, backward), run)


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    _launch(kernels.attend, work, plan, out, lse)


def backward(
    work: Work, plan: Schedule, upstream: Upstream, first: Tensor, second: Tensor | None
) -> None:
    _launch(kernels.attend_backward, work, plan, *upstream, first, second)
