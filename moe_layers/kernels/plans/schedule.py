"""Turn a layout and a batch into tasks of similar size, on the host.

A task owns one block of queries (or, for their gradients, of keys) in one head, and visits a range
of the live blocks on the other side. Positions are those of the keys. A global row or column is
cut into several tasks, which write to spare rows after the real ones and are merged afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe_layers.kernels.plans.areas import live_entries, ranges
from moe_layers.kernels.plans.documents import Piece, Sequences
from moe_layers.kernels.plans.recent import Recent

# A task may be this many times as long as the mean, or this many blocks, before it is cut.
_LONG_RATIO, _LONG_BLOCKS = 4, 16


class Task(NamedTuple):
    """The columns of `Schedule.tasks`."""

    batch: Tensor
    head: Tensor
    start: Tensor  # of the positions that it owns
    end: Tensor
    origin: Tensor  # where its document begins; block j on the other side starts j blocks later
    low: Tensor  # the positions that exist on the other side
    high: Tensor
    shift: Tensor  # a query's position, less its index
    first_entry: Tensor  # its range of `Schedule.blocks`
    end_entry: Tensor
    target: Tensor  # the row of the result at which it writes


class Schedule(NamedTuple):
    tasks: Tensor  # [tasks, 11] int64, the longest first
    blocks: Tensor  # int32: the live blocks of all rows, one row after the other
    rows: int  # of the result, spare ones included
    merged: Tensor  # [M]: the real rows that come in parts
    parts: Tensor  # [M, P]: the spare rows that hold those
    # The keys' gradients come once for each span of queries that a document can have.
    planes: int = 1


class Shape(NamedTuple):
    sequences: Sequences
    heads: int
    first_head: int
    block: int
    max_length: int
    causal: bool


_derived = WeakIdKeyDictionary()  # what a layout has given, for as long as that tensor lives


def schedule(layout: Tensor, shape: Shape, device: torch.device, owns_keys: bool) -> Schedule:
    """`layout` is on the host, and never changes."""
    # Packed documents differ from batch to batch, so few of their schedules are worth keeping.
    indices, plain, packed = _derived.setdefault(layout, (Recent(), Recent(), Recent(4)))
    schedules = packed if any(starts[1:] for starts in shape.sequences.starts) else plain

    def index(side: int) -> tuple[Tensor, Tensor]:
        entries = live_entries(layout, side, shape.causal, owns_keys)
        return entries, (entries % side).int().to(device)

    def make() -> Schedule:
        side = _side(shape)
        entries, blocks = indices.get((side, shape.causal, owns_keys, device), lambda: index(side))
        tasks, planes = _tasks(len(layout), side, entries, shape, owns_keys)
        length = planes * shape.sequences.keys if owns_keys else shape.sequences.queries
        real = len(shape.sequences.starts) * shape.heads * length
        tasks, rows, merged, parts = _cut(tasks, real, shape.block)
        return Schedule(tasks.to(device), blocks, rows, merged.to(device), parts.to(device), planes)

    found: Schedule = schedules.get((shape, owns_keys, device), make)
    return found


def _side(shape: Shape) -> int:
    """Of the layout's corner that is indexed: a power of two, so that lengths share it."""
    if (longest := shape.sequences.longest()) > shape.max_length:
        raise ValueError(
            f"a document has {longest} tokens: "
            f"raise max_seq_length ({shape.max_length}), or shorten it"
        )
    return min(1 << (longest // shape.block).bit_length(), -(-shape.max_length // shape.block))


def _tasks(
    layout_heads: int, side: int, entries: Tensor, shape: Shape, owns_keys: bool
) -> tuple[Tensor, int]:
    sequences, block = shape.sequences, shape.block
    pieces = torch.tensor([*sequences.pieces()], dtype=torch.long).view(-1, len(Piece._fields))
    batch, origin, document_end, first_query, end_query, shift, plane = pieces.T
    planes = 1 + int(plane.max()) if owns_keys and len(plane) else 1
    sides = (first_query, end_query), (origin, document_end)
    (start, end), (low, high) = sides[::-1] if owns_keys else sides
    row, piece = ranges((start - origin) // block, -((origin - end) // block))
    batch, origin, start, end, low, high, shift, plane = (
        column[piece] for column in (batch, origin, start, end, low, high, shift, plane)
    )
    start, end = start.maximum(origin + row * block), end.minimum(origin + (row + 1) * block)

    head = torch.arange(shape.heads)[:, None]
    base = ((head + shape.first_head) % layout_heads * side + row) * side
    if owns_keys:
        sequence = plane * len(sequences.starts) + batch
        target = (sequence * shape.heads + head) * sequences.keys + start
    else:
        target = (batch * shape.heads + head) * sequences.queries + start - shift
    columns = Task(
        batch, head, start, end, origin, low, high, shift,
        torch.searchsorted(entries, base + (low - origin) // block),
        torch.searchsorted(entries, base - (origin - high) // block), target,
    )  # fmt: skip
    return torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, 1), planes


def _cut(tasks: Tensor, rows: int, block: int) -> tuple[Tensor, int, Tensor, Tensor]:
    sizes = sizes_of(tasks)
    most = max(_LONG_RATIO * int(sizes.sum()) // max(len(sizes), 1), _LONG_BLOCKS)
    long, count = tasks[sizes > most], -(-int(sizes.max()) // most) if len(sizes) else 0
    pieces = long[:, None].repeat(1, count, 1)
    whole, piece = Task(*long.T[..., None]), Task(*pieces.unbind(-1))
    bounds = whole.first_entry + sizes_of(long)[:, None] * torch.arange(count + 1) // max(count, 1)
    piece.first_entry.copy_(bounds[:, :-1])
    piece.end_entry.copy_(bounds[:, 1:])
    piece.target.copy_(rows + block * torch.arange(len(long) * count).view(len(long), count))
    owner, within = (torch.arange(block) < whole.end - whole.start).nonzero(as_tuple=True)
    merged, parts = whole.target[owner, 0] + within, piece.target[owner] + within[:, None]
    tasks = torch.cat([tasks[sizes <= most], pieces.flatten(0, 1)])
    order = sizes_of(tasks).argsort(descending=True, stable=True)
    return tasks[order], rows + block * len(long) * count, merged, parts


def sizes_of(tasks: Tensor) -> Tensor:
    """How many blocks each task visits."""
    task = Task(*tasks.T)
    return task.end_entry - task.first_entry
