"""Key blocks that each query token has chosen, and their order by block. Nothing is read back.

Each document starts its blocks anew. Here they are numbered through a whole sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.recent import Recent

_recent = Recent()


class Places(NamedTuple):
    """Each query's own block, and the range of its document's. All are int32 [batch, queries]."""

    first: Tensor
    own: Tensor
    end: Tensor


class Blocks(NamedTuple):
    """How a batch is cut into blocks."""

    starts: Tensor  # int32 [batch, blocks + 1]. A sequence with fewer blocks ends in empty ones.
    positions: Tensor  # int32 [queries]
    places: Places
    on_host: Places

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.starts.shape[1] - 1


def blocks_of(sequences: Sequences, block: int, device: torch.device) -> Blocks:
    def make() -> Blocks:
        positions = torch.cat([torch.arange(*span, dtype=torch.int32) for span in sequences.spans])
        rows = [
            [at for start, end in sequences.documents(batch) for at in range(start, end, block)]
            for batch in range(len(sequences.starts))
        ]
        starts = torch.full((len(rows), max(map(len, rows), default=0) + 1), sequences.keys).int()
        places = torch.empty(3, len(rows), len(positions), dtype=torch.int32)
        for batch, row in enumerate(rows):
            starts[batch, : len(row)] = torch.tensor(row)
            bounds = torch.tensor([*sequences.starts[batch], sequences.keys], dtype=torch.int32)
            firsts = torch.searchsorted(starts[batch], bounds)
            following = torch.searchsorted(bounds, positions, right=True)
            own = torch.searchsorted(starts[batch], positions, right=True) - 1
            places[:, batch] = torch.stack([firsts[following - 1], own, firsts[following]])
        moved = Places(*places.to(device))
        return Blocks(starts.to(device), positions.to(device), moved, Places(*places))

    return _recent.get((sequences, block, device), make)


class Selection(NamedTuple):
    chosen: Tensor  # int32 [batch, key heads, queries, n], contiguous: distinct blocks, or -1
    starts: Tensor  # as in `Blocks`
    positions: Tensor

    @staticmethod
    def of(within_documents: Tensor, blocks: Blocks) -> "Selection":
        """A block outside the query's document is none."""
        first, _, end = (column[:, None, :, None] for column in blocks.places)
        exists = (within_documents >= 0) & (within_documents < end - first)
        chosen = torch.where(exists, within_documents + first, -1).int().contiguous()
        return Selection(chosen, blocks.starts, blocks.positions)

    def of_queries(self, queries: slice) -> "Selection":
        own = self.chosen[:, :, queries].contiguous()
        return Selection(own, self.starts, self.positions[queries])

    @property
    def segments(self) -> int:
        """A segment is one block in one key head of one sequence."""
        return self.chosen.shape[:2].numel() * (self.starts.shape[1] - 1)


class Tasks(NamedTuple):
    """A task is some of the choices that name one segment. The last tasks may have none."""

    order: Tensor  # the flat indices of the choices, by segment and then by token
    segment: Tensor  # [tasks]
    first: Tensor  # [tasks]: its range of `order`
    end: Tensor
    bounds: Tensor  # [segments + 1]: each segment's range of tasks


def sort_by_block(selection: Selection, per_task: int) -> Tasks:
    """Tokens choose blocks as they choose experts, and sorting gives dense matmuls here too."""
    chosen, segments, device = selection.chosen, selection.segments, selection.chosen.device
    heads = chosen.shape[:2]
    numbers = torch.arange(segments + 1, dtype=torch.int32, device=device)
    firsts = numbers[: -1 : segments // heads.numel()].view(*heads, 1, 1)
    labels, order = torch.where(chosen < 0, segments, chosen + firsts).flatten().sort(stable=True)
    offsets = torch.searchsorted(labels, numbers)
    bounds = torch.nn.functional.pad((-(-offsets.diff() // per_task)).cumsum(0), (1, 0))
    task = torch.arange(min(len(order), len(order) // per_task + segments), device=device)
    segment = (torch.searchsorted(bounds, task, right=True) - 1).clamp_(max=segments - 1)
    first = offsets[segment] + (task - bounds[segment]) * per_task
    end = offsets[segment + 1].minimum(first + per_task)
    return Tasks(order, segment, first.minimum(end), end, bounds)
