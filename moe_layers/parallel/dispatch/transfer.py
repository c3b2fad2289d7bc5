"""An uneven all-to-all that runs in the background, forward and backward. W ranks.

Rows leave in one block per destination and arrive in one block per source, in order of rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.groups import Group, rank_in


class _Hop(NamedTuple):
    """One all-to-all. Before it, rows lie in a grid of `blocks`, which is transposed."""

    blocks: Tensor | None
    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class Path:
    group: Group
    counts: Tensor  # [W, W] on the host: rows from each rank to each rank
    ranks_per_node: int | None = None

    def reversed(self) -> "Path":
        return Path(self.group, self.counts.T, self.ranks_per_node)

    def hops(self) -> list[_Hop]:
        rank, ranks, width = rank_in(self.group), len(self.counts), self.ranks_per_node
        if width is None or not 1 < width < ranks:
            return [_Hop(None, self.counts[rank].tolist(), self.counts[:, rank].tolist())]
        # A row first moves to the rank in this node with the same local rank as its destination.
        node, local = divmod(rank, width)
        grid = self.counts.reshape(ranks // width, width, ranks // width, width)
        leaving = grid[node, local]  # [to node, to local rank]
        passing = grid[node, :, :, local]  # [from local rank, to node]
        arriving = grid[:, :, node, local]  # [from node, from local rank]

        def splits(peers: Any, counts: Tensor) -> list[int]:
            per_rank = torch.zeros_like(leaving)
            per_rank[peers] = counts
            return per_rank.flatten().tolist()

        same_local_rank = (slice(None), local)
        return [
            _Hop(leaving, splits(node, leaving.sum(0)), splits(node, passing.sum(1))),
            _Hop(
                passing,
                splits(same_local_rank, passing.sum(0)),
                splits(same_local_rank, arriving.sum(1)),
            ),
        ]


def _transposed(rows: Tensor, blocks: Tensor | None) -> Tensor:
    if blocks is None:
        return rows.contiguous()
    parts, width = rows.split(blocks.flatten().tolist()), blocks.shape[1]
    return torch.cat([part for column in range(width) for part in parts[column::width]])


class Transfer:
    """Construct it to start sending; `finish` waits, and returns what arrived."""

    def __init__(self, path: Path, traffic: Traffic, *tensors: Tensor) -> None:
        self._state, self._traffic = _InFlight(path), traffic
        with traffic.timing():
            self._buffers = _Start.apply(self._state, *tensors)
        rank = rank_in(path.group)
        rows = sum(sum(hop.sent) - hop.sent[rank] for hop in path.hops())
        traffic.bytes_sent += rows * sum(t.shape[1] * t.element_size() for t in tensors)

    def finish(self) -> tuple[Tensor, ...]:
        with self._traffic.timing():
            arrived: tuple[Tensor, ...] = _Finish.apply(self._state, *self._buffers)
        return arrived


class _InFlight:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.returning: tuple[Tensor, ...] = ()
        self._pending: list[Any] = []

    def launch(self, path: Path, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The results may be read only after `wait`."""
        for hop in path.hops():
            self.wait()
            sent = [_transposed(tensor, hop.blocks) for tensor in tensors]
            tensors = [tensor.new_empty(sum(hop.received), tensor.shape[1]) for tensor in sent]
            self._pending = [
                dist.all_to_all_single(
                    into.detach(), rows, hop.received, hop.sent, path.group, async_op=True
                )
                for into, rows in zip(tensors, sent, strict=True)
            ]
        return tuple(tensors)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()


# Backward meets these two in the opposite order, so they swap roles and it overlaps as well.
class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _InFlight, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        return state.launch(state.path, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        state = ctx.state
        state.wait()
        returned, state.returning = state.returning, ()
        return None, *returned


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _InFlight, *buffers: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        state.wait()
        return buffers

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.state.returning = ctx.state.launch(ctx.state.path.reversed(), grads)
        return None, *grads  # only to lead autograd on to `_Start`
