"""Turn a layout and a batch into tasks of similar size, on the host.

A task owns one block of queries (or, for their gradients, of keys) in one head, and visits a range
of the live blocks on the other side. Positions are those of the keys. A global row or column is
cut into several tasks, which write to spare rows after the real ones and are merged afterwards.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# A task may be this many times as long as the mean, or this many blocks, before it is cut.
_LONG_RATIO, _LONG_BLOCKS = 4, 16
_CACHED_SHAPES = 8


class Task(NamedTuple):
    """The columns of `Schedule.tasks`."""

    batch: Tensor
    head: Tensor
    start: Tensor  # of the positions that it owns
    end: Tensor
    document_start: Tensor  # block j on the other side starts j blocks after this
    document_end: Tensor
    first_entry: Tensor  # its range of `Schedule.blocks`
    end_entry: Tensor
    target: Tensor  # the row of the result at which it writes


class Schedule(NamedTuple):
    tasks: Tensor  # [tasks, 9] int64, the longest first
    blocks: Tensor  # int32: the live blocks of all rows, one row after the other
    rows: int  # of the result, spare ones included
    merged: Tensor  # [M]: the real rows that come in parts
    parts: Tensor  # [M, P]: the spare rows that hold those


class Shape(NamedTuple):
    batch: int
    heads: int
    first_head: int
    queries: int
    keys: int
    block: int
    max_length: int
    causal: bool


_derived = WeakIdKeyDictionary()  # what a layout has given, for as long as that tensor lives


def schedule(
    layout: Tensor, shape: Shape, documents: Tensor | None, device: torch.device, owns_keys: bool
) -> Schedule:
    """`layout` is on the host, and never changes."""
    indices, recent = _derived.setdefault(layout, ({}, OrderedDict()))
    side = (shape.causal, owns_keys, device)
    with torch.device("cpu"):
        if side not in indices:
            live = layout.tril() if shape.causal else layout
            entries = (live.mT if owns_keys else live).flatten().nonzero()[:, 0]
            indices[side] = entries, (entries % layout.shape[-1]).int().to(device)
        key = (side, shape)
        if documents is None and key in recent:
            found: Schedule = recent[key]
            return found
        entries, blocks = indices[side]
        tasks = _tasks(layout.shape, entries, shape, documents, owns_keys)
        length = shape.keys if owns_keys else shape.queries
        tasks, rows, merged, parts = _cut(tasks, shape.batch * shape.heads * length, shape.block)
        made = Schedule(tasks.to(device), blocks, rows, merged.to(device), parts.to(device))
    if documents is None:
        recent[key] = made
        if len(recent) > _CACHED_SHAPES:
            recent.popitem(last=False)
    return made


def _documents(shape: Shape, ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The batch, start and end of each document."""
    if ids is None or not ids.numel():
        batch = torch.arange(shape.batch)
        return batch, torch.zeros_like(batch), torch.full_like(batch, shape.keys)
    ids = ids.cpu()
    changes, edge = ids[:, 1:] != ids[:, :-1], torch.ones(shape.batch, 1, dtype=torch.bool)
    batch, starts = torch.cat([edge, changes], 1).nonzero(as_tuple=True)
    ends = torch.cat([changes, edge], 1).nonzero()[:, 1] + 1
    if (longest := int((ends - starts).max())) > shape.max_length:
        raise ValueError(
            f"a document has {longest} tokens: "
            f"raise max_seq_length ({shape.max_length}), or shorten it"
        )
    return batch, starts, ends


def _tasks(
    layout_shape: torch.Size, entries: Tensor, shape: Shape, ids: Tensor | None, owns_keys: bool
) -> Tensor:
    block, first_query, side = shape.block, shape.keys - shape.queries, layout_shape[-1]
    first_owned = 0 if owns_keys else first_query
    batch, starts, ends = _documents(shape, ids)
    counts = -(-(ends - starts) // block)
    document = torch.repeat_interleave(counts)
    row = torch.arange(len(document)) - (counts.cumsum(0) - counts)[document]
    end = torch.minimum(starts[document] + (row + 1) * block, ends[document])
    start = (starts[document] + row * block).clamp(min=first_owned)
    document, row, start, end = (column[start < end] for column in (document, row, start, end))

    head = torch.arange(shape.heads)[:, None]
    base = ((head + shape.first_head) % layout_shape[0] * side + row) * side
    limit = counts[document]
    # Keys visit only the blocks that hold queries.
    lowest = ((first_query - starts[document]) // block).clamp(min=0) * owns_keys
    target = (
        (batch[document] * shape.heads + head) * (shape.keys - first_owned) + start - first_owned
    )
    columns = Task(
        batch[document], head, start, end, starts[document], ends[document],
        torch.searchsorted(entries, base + torch.minimum(lowest, limit)),
        torch.searchsorted(entries, base + limit), target,
    )  # fmt: skip
    return torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, 1)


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
