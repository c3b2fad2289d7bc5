"""An attention layout as a list of areas, whose size follows its blocks and not their square.

A layout is a bool grid [heads, blocks, blocks], or constant int32 areas [heads, count, 5].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CELLS_AT_ONCE = 1 << 22


class Area(NamedTuple):
    """In each of its rows, the columns from `left` to `right`, both moved by `slope` x the row."""

    top: int
    bottom: int
    left: int
    right: int
    slope: int = 0


def stack_areas(heads: Sequence[Sequence[Sequence[int]] | Tensor]) -> Tensor:
    each = [torch.as_tensor(one, dtype=torch.int32, device="cpu").view(-1, 5) for one in heads]
    return torch.nn.utils.rnn.pad_sequence(each, batch_first=True)


def ranges(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of all these ranges, one after the other, and the range that each is from."""
    counts = (ends - starts).clamp(min=0)
    source = torch.repeat_interleave(counts)
    shifts = starts - (counts.cumsum(0) - counts)
    return torch.arange(len(source), device=starts.device) + shifts[source], source


def _runs(areas: Tensor, side: int, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
    """One head's areas, row by row: the row, and its range of columns."""
    rows, source = ranges(areas[:, 0].long(), areas[:, 1].long().clamp(max=side))
    left, right, slope = areas[source, 2:].long().T
    right = (right + slope * rows).clamp(max=side)
    return rows, (left + slope * rows).clamp(min=0), right.minimum(rows + 1) if causal else right


def live_entries(layout: Tensor, side: int, causal: bool, transposed: bool) -> Tensor:
    """The live blocks in the top-left corner, as sorted indices into [heads, `side`, `side`]."""
    if layout.dtype == torch.bool:
        live = layout[:, :side, :side].tril() if causal else layout[:, :side, :side]
        return (live.mT if transposed else live).flatten().nonzero()[:, 0]
    heads = []
    for head, areas in enumerate(layout):
        rows, left, right = _runs(areas, side, causal)
        columns, source = ranges(left, right)
        major, minor = (columns, rows[source]) if transposed else (rows[source], columns)
        heads.append(((head * side + major) * side + minor).unique())
    return torch.cat(heads)


def draw_areas(grid: Tensor, areas: Sequence[Sequence[int]]) -> None:
    """Fill them into one head's grid."""
    for top, bottom, left, right, slope in areas:
        if not slope:
            grid[top:bottom, left:right] = True
            continue
        for row in range(top, min(bottom, len(grid))):
            grid[row, max(left + row, 0) : max(right + row, 0)] = True


def areas_of_grid(grid: Tensor) -> Tensor | None:
    """Each row's runs of live blocks as areas, or None if they would be larger than the grid."""
    heads, size, step = [], 0, max(_CELLS_AT_ONCE // grid.shape[-1], 1)
    for head in grid:
        found = []
        for top in range(0, len(head), step):
            padded = torch.nn.functional.pad(head[top : top + step].cpu(), (1, 1))
            rows, edges = (padded[:, 1:] != padded[:, :-1]).nonzero().T
            rows = rows[::2] + top
            found.append(torch.stack([rows, rows + 1, edges[::2], edges[1::2], rows * 0], 1).int())
            if (size := size + found[-1].nbytes) > grid.numel():
                return None
        heads.append(torch.cat(found))
    return stack_areas(heads)


def window_areas(size: int, first_tokens: int, block: int, blocks: int) -> list[Area]:
    """The blocks that a window touches, to either side."""
    reach = min(-(-(size - 1) // block), blocks)
    first = min(-(-first_tokens // block), blocks)
    return [Area(0, blocks, -reach, reach + 1, 1), Area(0, blocks, 0, first)]
