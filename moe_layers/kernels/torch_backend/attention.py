"""Attention in PyTorch's own ops, a bounded number of tasks at a time.

N tasks each own A positions and visit B, padded to the longest among them.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention import Upstream, Work
from moe_layers.kernels.plans.schedule import Schedule, Task, sizes_of
from moe_layers.kernels.precision import at_least_fp32

_ELEMENTS_AT_ONCE = 1 << 21


class _Tiles:
    """Matrices are [N, queries, keys], whichever side the tasks own."""

    def __init__(
        self, work: Work, tasks: Tensor, blocks: Tensor, width: int, owns_keys: bool
    ) -> None:
        self.work, self.task = work, (task := Task(*tasks.T[..., None]))
        self.offset = work.k.shape[2] - work.q.shape[2]
        within = torch.arange(work.block, device=tasks.device)
        owned = task.start + within[: work.block if owns_keys else work.q.shape[2]]
        self.owned_live = owned < task.end
        self.targets = (task.target + owned - task.start)[self.owned_live]
        owned = torch.minimum(owned, task.end - 1)

        entries = task.first_entry + torch.arange(width, device=tasks.device)
        chosen = blocks[entries.clamp(max=len(blocks) - 1)] if len(blocks) else entries
        visited = (
            task.document_start[..., None] + chosen[..., None] * work.block + within
        ).flatten(1)
        live = (entries < task.end_entry).repeat_interleave(work.block, 1) & (
            visited < task.document_end
        )
        if owns_keys:
            live &= visited >= self.offset
        # A place that is not live reads the last position, and `_gather` blanks it.
        visited = visited.masked_fill(~live, work.k.shape[2] - 1)

        sides = [(owned, self.owned_live), (visited, live)]
        (self.queries, self.live_queries), (self.keys, self.live_keys) = (
            sides[::-1] if owns_keys else sides
        )
        if work.padding is not None:
            self.live_keys = self.live_keys & ~work.padding[task.batch, self.keys]

    def _gather(self, tensor: Tensor, positions: Tensor, live: Tensor) -> Tensor:
        head = self.task.head // (self.work.q.shape[1] // tensor.shape[1])
        rows = tensor[self.task.batch, head, positions].to(at_least_fp32(tensor.dtype))
        return rows.masked_fill_(~live[..., None], 0)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor, self.queries - self.offset, self.live_queries)

    def of_keys(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor, self.keys, self.live_keys)

    @cached_property
    def q(self) -> Tensor:
        return self.of_queries(self.work.q)

    @cached_property
    def k(self) -> Tensor:
        return self.of_keys(self.work.k)

    def bias_index(self) -> tuple[Tensor, ...]:
        batch, head = self.task.batch[..., None], self.task.head[..., None]
        return batch, head, self.queries[..., None] - self.offset, self.keys[:, None]

    def scores(self) -> Tensor:
        scores = self.q @ self.k.mT * self.work.scale
        if self.work.bias is not None:
            scores += self.work.bias[self.bias_index()]
        seen = self.live_queries[..., None] & self.live_keys[:, None]
        if self.work.causal:
            seen &= self.keys[:, None] <= self.queries[..., None]
        return scores.masked_fill_(~seen, -torch.inf)

    @cached_property
    def kept(self) -> Tensor | float:
        if self.work.keys is None:
            return 1.0
        keys = self.work.keys[self.task.batch, self.task.head, self.queries - self.offset]
        return dropout.multipliers(
            keys[..., None], self.keys[:, None], self.work.dropout, self.q.dtype
        )

    def pull_back(self, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the scores' gradient, and the output's."""
        lse, delta = self.of_queries(upstream.lse), self.of_queries(upstream.delta[..., None])
        weights = (self.scores() - lse[..., :1] - lse[..., 1:]).exp_()
        grad = self.of_queries(upstream.grad)
        return weights, weights * (grad @ self.of_keys(self.work.v).mT * self.kept - delta), grad

    def store(self, result: Tensor, values: Tensor) -> None:
        result[self.targets] = values[self.owned_live].to(result.dtype)


def _in_batches(work: Work, plan: Schedule, owns_keys: bool) -> Iterator[_Tiles]:
    sizes, done = sizes_of(plan.tasks).tolist(), 0
    while done < len(sizes):
        width = max(sizes[done], 1)  # the longest come first
        count = max(_ELEMENTS_AT_ONCE // (width * work.block * max(work.block, work.q.shape[3])), 1)
        yield _Tiles(work, plan.tasks[done : done + count], plan.blocks, width, owns_keys)
        done += count


def forward(work: Work, plan: Schedule, out: Tensor, lse: Tensor) -> None:
    for tiles in _in_batches(work, plan, False):
        scores = tiles.scores()
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak.masked_fill(peak == -torch.inf, 0)).exp_()
        total = weights.sum(-1, keepdim=True).clamp(min=1)  # below 1 only if nothing is seen
        tiles.store(out, weights * tiles.kept @ tiles.of_keys(work.v) / total)
        tiles.store(lse, torch.cat([peak, total.log()], -1))


def backward(
    work: Work, plan: Schedule, upstream: Upstream, first: Tensor, second: Tensor | None
) -> None:
    if work.q.shape[2] == 0 and second is not None:
        first.zero_()
        second.zero_()
        return
    for tiles in _in_batches(work, plan, second is not None):
        weights, grad_scores, grad = tiles.pull_back(upstream)
        if second is None:
            tiles.store(first, grad_scores @ tiles.k * work.scale)
        else:
            tiles.store(first, grad_scores.mT @ tiles.q * work.scale)
            tiles.store(second, (weights * tiles.kept).mT @ grad)


def bias_gradient(work: Work, plan: Schedule, upstream: Upstream, shape: torch.Size) -> Tensor:
    """Summed over the dimensions along which a bias of this `shape` is broadcast."""
    total = upstream.lse.new_zeros(shape)
    strides = total.expand(*work.q.shape[:3], work.k.shape[2]).stride()
    for tiles in _in_batches(work, plan, False):
        _, grad_scores, _ = tiles.pull_back(upstream)
        places = sum(
            index * stride for index, stride in zip(tiles.bias_index(), strides, strict=True)
        )
        assert isinstance(places, Tensor)
        # On each device, the one of the two that adds in a fixed order.
        if total.is_cpu:
            total.view(-1).index_add_(0, places.flatten(), grad_scores.flatten())
        else:
            total.view(-1).index_put_((places.flatten(),), grad_scores.flatten(), accumulate=True)
    return total
