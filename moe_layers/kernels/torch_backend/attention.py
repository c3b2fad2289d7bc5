"""Attention in PyTorch's own ops, a bounded number of tasks at a time.

N tasks each own A positions and visit B, padded to the longest among them.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention.products import add_rows, capped
from moe_layers.kernels.ops.attention.work import PlanFor, Upstream, Work, key_gradients
from moe_layers.kernels.plans.schedule import Schedule, Task, sizes_of
from moe_layers.kernels.precision import at_least_fp32

_ELEMENTS_AT_ONCE = 1 << 21

empty = Tensor.new_empty


def row_dots(upstream: Upstream) -> Tensor:
    """[batch, heads, queries]: grad . output, which the softmax's gradient subtracts."""
    return (upstream.grad.to(upstream.lse.dtype) * upstream.out).sum(-1)


def softmax_parts(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights before their division, the highest score, and the divisor."""
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak == -torch.inf, 0)).exp_()
    return weights, peak, weights.sum(-1, keepdim=True).clamp(min=1)  # below 1 if nothing is seen


class _Tiles:
    """Matrices are [N, queries, keys], whichever side the tasks own."""

    def __init__(
        self, work: Work, tasks: Tensor, blocks: Tensor, width: int, owns_keys: bool
    ) -> None:
        self.work, self.task = work, (task := Task(*tasks.T[..., None]))
        within = torch.arange(work.block, device=tasks.device)
        owned = task.start + within[: work.block if owns_keys else work.q.shape[2]]
        self.owned_live = owned < task.end
        self.targets = (task.target + owned - task.start)[self.owned_live]
        owned = torch.minimum(owned, task.end - 1)

        entries = task.first_entry + torch.arange(width, device=tasks.device)
        chosen = blocks[entries.clamp(max=len(blocks) - 1)] if len(blocks) else entries
        visited = (task.origin[..., None] + chosen[..., None] * work.block + within).flatten(1)
        live = (entries < task.end_entry).repeat_interleave(work.block, 1)
        live &= (task.low <= visited) & (visited < task.high)
        # A place that is not live reads the last position, and `_gather` blanks it.
        visited = torch.where(live, visited, task.high - 1)

        sides = [(owned, self.owned_live), (visited, live)]
        (self.queries, self.live_queries), (self.keys, self.live_keys) = (
            sides[::-1] if owns_keys else sides
        )
        self.rows = self.queries - task.shift
        if work.padding is not None:
            self.live_keys = self.live_keys & ~work.padding[task.batch, self.keys]

    def _gather(self, tensor: Tensor, positions: Tensor, live: Tensor) -> Tensor:
        head = self.task.head // (self.work.q.shape[1] // tensor.shape[1])
        rows = tensor[self.task.batch, head, positions].to(at_least_fp32(tensor.dtype))
        return rows.masked_fill_(~live[..., None], 0)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor, self.rows, self.live_queries)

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
        return batch, head, self.rows[..., None], self.keys[:, None]

    def scores(self) -> tuple[Tensor, Tensor | float]:
        """With the slope of their soft cap."""
        work = self.work
        scores, slope = capped(self.q @ self.k.mT * work.scale, work.softcap)
        if work.bias is not None:
            scores += work.bias[self.bias_index()]
        seen = self.live_queries[..., None] & self.live_keys[:, None]
        if work.causal:
            seen &= self.keys[:, None] <= self.queries[..., None]
        if work.window:
            is_first = self.keys - self.task.origin < work.first_tokens
            distance = (self.queries[..., None] - self.keys[:, None]).abs()
            seen &= (distance < work.window) | is_first[:, None]
        return scores.masked_fill_(~seen, -torch.inf), slope

    @cached_property
    def kept(self) -> Tensor | float:
        if self.work.keys is None:
            return 1.0
        keys = self.work.keys[self.task.batch, self.task.head, self.rows]
        return dropout.multipliers(
            keys[..., None], self.keys[:, None], self.work.dropout, self.q.dtype
        )

    def pull_back(self, upstream: Upstream, delta: Tensor) -> tuple[Tensor, ...]:
        """The weights, and the gradients of the scores, of the dot products and of the output."""
        lse, (scores, slope) = self.of_queries(upstream.lse), self.scores()
        weights = (scores - lse[..., :1] - lse[..., 1:]).exp_()
        grad, delta = self.of_queries(upstream.grad), self.of_queries(delta[..., None])
        grad_scores = weights * (grad @ self.of_keys(self.work.v).mT * self.kept - delta)
        return weights, grad_scores, grad_scores * (slope * self.work.scale), grad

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
        weights, peak, total = softmax_parts(tiles.scores()[0])
        tiles.store(out, weights * tiles.kept @ tiles.of_keys(work.v) / total)
        tiles.store(lse, torch.cat([peak, total.log()], -1))


def backward(
    work: Work, plan_for: PlanFor, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    delta, by_keys = row_dots(upstream), plan_for(True)
    for tiles in _in_batches(work, plan_for(False), False):
        tiles.store(grad_q, tiles.pull_back(upstream, delta)[2] @ tiles.k)

    def fill(grad_k: Tensor, grad_v: Tensor) -> None:
        for tiles in _in_batches(work, by_keys, True):
            weights, _, grad_dots, grad = tiles.pull_back(upstream, delta)
            tiles.store(grad_k, grad_dots.mT @ tiles.q)
            tiles.store(grad_v, (weights * tiles.kept).mT @ grad)

    return key_gradients(work, by_keys, fill)


def bias_gradient(work: Work, plan: Schedule, upstream: Upstream, shape: torch.Size) -> Tensor:
    """Summed over the dimensions along which a bias of this `shape` is broadcast."""
    total, delta = upstream.lse.new_zeros(shape), row_dots(upstream)
    strides = total.expand(*work.q.shape[:3], work.k.shape[2]).stride()
    for tiles in _in_batches(work, plan, False):
        places = sum(
            index * stride for index, stride in zip(tiles.bias_index(), strides, strict=True)
        )
        assert isinstance(places, Tensor)
        add_rows(total.view(-1), places.flatten(), tiles.pull_back(upstream, delta)[1].flatten())
    return total
