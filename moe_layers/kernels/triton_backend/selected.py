"""Launches `device/selected.py`. Shapes are as in `kernels/ops/attention/work.py`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from triton import cdiv

from moe_layers.kernels.ops.attention.work import Upstream, Work
from moe_layers.kernels.plans.selection import Selection, sort_by_block
from moe_layers.kernels.triton_backend import attention, launch
from moe_layers.kernels.triton_backend.attention import empty, padded, prepare, row_dots
from moe_layers.kernels.triton_backend.device import selected as kernels
from moe_layers.kernels.triton_backend.tuning import choose

__all__ = ["backward", "empty", "forward", "prepare", "row_dots"]

PARTIAL_BYTES = 1 << 30  # the partial results of one run of tokens
ROWS_PER_TASK = 2048  # a block that every token chooses is shared out among many programs


class Tiles(NamedTuple):
    ROWS: int
    num_warps: int
    num_stages: int
    maxnreg: int = 255


def _keys_at_once(work: Work, backward: bool) -> int:
    """Backward keeps two sums of this many rows in registers."""
    row_bytes, is_roomy = attention.row_bytes_of(work), launch.architecture() in (90, 100)
    if work.q.element_size() == 4:
        return min(work.block, 32 if row_bytes <= 256 else 16)
    room = 128 * 256 if is_roomy else 64 * (128 if backward else 256)
    return max(min(work.block, room // row_bytes), 16)


def _candidates(work: Work, keys: int, backward: bool) -> list[Tiles]:
    """The tests compile each, and check that it fits its GPU. None has been timed on a GPU."""
    row_bytes, is_roomy = attention.row_bytes_of(work), launch.architecture() in (90, 100)
    if row_bytes > 512 and backward:
        return [Tiles(16, 16, 1, maxnreg=128)]
    if work.q.element_size() == 4 or row_bytes > 256:
        return [Tiles(16, 8, 1)]
    if not backward:
        first = Tiles(64, 4 if is_roomy and not work.softcap and work.keys is None else 8, 3)
        return [first, Tiles(128, 8, 3), Tiles(128, 8, 5)] if is_roomy else [first]
    rows = 16 if work.softcap or work.keys is not None or not is_roomy else 32
    first = Tiles(rows, 4 if is_roomy and keys <= 64 else 8, 3)
    return [first, first._replace(ROWS=64), first._replace(num_stages=5)] if is_roomy else [first]


class _Run:
    """Some consecutive query tokens, with their choices sorted by block."""

    def __init__(self, work: Work, selection: Selection, tokens: slice, keys: int) -> None:
        self.work, self.whole, self.own = work, selection, selection.of_queries(tokens)
        self.group, self.keys = work.q.shape[1] // work.k.shape[1], keys
        self.parts, self.tokens = work.block // keys, (tokens.start, self.own.chosen.shape[2])
        self.tasks = sort_by_block(self.own, cdiv(ROWS_PER_TASK, self.group))
        self.rows = self.own.chosen.numel() * self.parts * self.group
        self.programs = len(self.tasks.segment) * self.parts
        self.blocks = work.k.shape[1], selection.starts.shape[1] - 1
        self.sizes = {"GROUP": self.group, "CHOICES": self.own.chosen.shape[3], "PARTS": self.parts}

    def attend(self, kernel: Any, *rest: Tensor) -> None:
        work, backward = self.work, kernel is kernels.attend_selected_backward

        def run(tiles: Tiles) -> tuple[Tensor, ...]:
            kernel[(self.programs,)](
                *attention.projections(work), work.padding, work.keys, self.whole.starts,
                self.whole.positions, *self.tasks[:4], *self.blocks, work.q.shape[2],
                work.k.shape[2], *self.tokens, *attention.score_arguments(work), *rest,
                KEYS=self.keys, **self.sizes, **attention.constants(work), **tiles._asdict(),
            )  # fmt: skip
            return rest[3 * backward :]

        def compared(tiles: Tiles) -> tuple[Tensor, ...]:
            for partial in rest[3 * backward :]:  # the rows of a choice of none are never written
                partial.zero_()
            return run(tiles)

        problem = ("selected", backward, work.q.dtype, work.q.shape[3], work.v.shape[3], work.block)
        run(choose(problem, _candidates(work, self.keys, backward), compared))

    def merge(self, partial: Tensor, partial_lse: Tensor | None, *results: Tensor | None) -> None:
        width, count = partial.shape[1], self.own.chosen.shape[:3].numel() * self.group
        rows = 2048 // padded(width)
        kernels.merge[(cdiv(count, rows),)](
            partial, partial_lse, self.own.chosen, *results, count, self.work.q.shape[2],
            *self.tokens, width, padded(width), ROWS=rows, **self.sizes,
        )  # fmt: skip

    def add_key_sums(self, partial: Tensor, sums: Tensor) -> None:
        width, block = sums.shape[3], self.work.block
        keys = min(block, 2048 // padded(width))
        kernels.add_key_sums[(self.own.segments * (block // keys),)](
            partial, self.tasks.bounds, self.whole.starts, sums, *self.blocks, sums.shape[2],
            width, padded(width), keys, block // keys,
        )  # fmt: skip


def _runs(work: Work, selection: Selection, backward: bool) -> Iterator[_Run]:
    (batch, heads, queries, _), keys = work.q.shape, _keys_at_once(work, backward)
    rows = batch * heads * selection.chosen.shape[3] * (work.block // keys)
    step = max(PARTIAL_BYTES // (rows * attention.row_bytes_of(work)), 1)
    return (_Run(work, selection, slice(at, at + step), keys) for at in range(0, queries, step))


def forward(work: Work, selection: Selection, out: Tensor, lse: Tensor) -> None:
    with launch.on_device_of(out):
        for run in _runs(work, selection, False):
            partials = out.new_empty(run.rows, out.shape[1]), lse.new_empty(run.rows)
            run.attend(kernels.attend_selected, *partials)
            run.merge(*partials, out, lse)
            del partials  # before the next run's are made


def backward(
    work: Work, selection: Selection, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    given = upstream.grad, upstream.lse, row_dots(upstream)
    sums = [upstream.lse.new_zeros(x.shape) for x in (work.k, work.v)]
    with launch.on_device_of(grad_q):
        for run in _runs(work, selection, True):
            of_queries = grad_q.new_empty(run.rows, grad_q.shape[1])
            of_keys = [x.new_empty(run.programs * run.keys, x.shape[3]) for x in sums]
            run.attend(kernels.attend_selected_backward, *given, of_queries, *of_keys)
            run.merge(of_queries, None, grad_q, None)
            for partial, total in zip(of_keys, sums, strict=True):
                run.add_key_sums(partial, total)
            del of_queries, of_keys
    return sums[0].to(work.k.dtype), sums[1].to(work.v.dtype)
