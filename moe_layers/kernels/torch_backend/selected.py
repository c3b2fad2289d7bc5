"""Attention over each token's own blocks in PyTorch's own ops, a run of tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe_layers.kernels import dropout
from moe_layers.kernels.ops.attention import products
from moe_layers.kernels.ops.attention.work import Upstream, Work
from moe_layers.kernels.plans.selection import Selection
from moe_layers.kernels.precision import at_least_fp32
from moe_layers.kernels.torch_backend.attention import empty, row_dots, softmax_parts

__all__ = ["backward", "empty", "forward", "row_dots"]


class _Keys:
    """The keys and values as the segments that `Products` takes."""

    def __init__(self, work: Work, selection: Selection) -> None:
        self.places, self.exists = products.key_positions(
            selection.starts, work.block, work.padding
        )
        self.k, self.v = (
            products.in_blocks(x, self.places, self.exists).flatten(0, 2) for x in (work.k, work.v)
        )


class _Run:
    def __init__(self, work: Work, selection: Selection, keys: _Keys, tokens: slice) -> None:
        self._work, self._tokens, own = work, tokens, selection.of_queries(tokens)
        self.products, self.q = products.Products(own), self.of(work.q)
        places, seen = (products.of_chosen(x, own.chosen) for x in (keys.places, keys.exists))
        if work.causal:
            seen &= places <= own.positions[:, None, None]
        dots = self.products.dots(self.q, keys.k)
        scores, self.slope = products.capped(dots * work.scale, work.softcap)
        self.scores = scores.masked_fill_(~seen, -torch.inf)
        self.kept: Tensor | float = 1.0
        if work.keys is not None:
            row_keys = self.of(work.keys)[..., None]
            self.kept = dropout.multipliers(row_keys, places, work.dropout, scores.dtype)

    def of(self, x: Tensor) -> Tensor:
        return products.by_token(x, self._work.k.shape[1], self._tokens)

    def store(self, flat: Tensor, values: Tensor) -> None:
        rows = flat.view(*self._work.q.shape[:3], -1)
        rows[:, :, self._tokens] = values.transpose(2, 3).flatten(1, 2)


def _runs(work: Work, selection: Selection, keys: _Keys) -> Iterator[_Run]:
    batch, heads, queries, dim = work.q.shape
    per_token = batch * heads * selection.chosen.shape[3] * max(work.block, dim)
    for tokens in products.chunks(queries, per_token, work.q.device):
        yield _Run(work, selection, keys, tokens)


def forward(work: Work, selection: Selection, out: Tensor, lse: Tensor) -> None:
    keys = _Keys(work, selection)
    for run in _runs(work, selection, keys):
        weights, peak, total = softmax_parts(run.scores)
        run.store(out, run.products.weighted(weights * run.kept, keys.v) / total)
        run.store(lse, torch.cat([peak, total.log()], -1))


def backward(
    work: Work, selection: Selection, upstream: Upstream, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    keys, delta = _Keys(work, selection), row_dots(upstream)[..., None]
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=at_least_fp32(x.dtype)) for x in (keys.k, keys.v))
    for run in _runs(work, selection, keys):
        lse, grad = run.of(upstream.lse), run.of(upstream.grad)
        weights = (run.scores - lse[..., :1] - lse[..., 1:]).exp_()
        grad_scores = weights * (run.products.dots(grad, keys.v) * run.kept - run.of(delta))
        grad_dots = grad_scores * (run.slope * work.scale)
        run.store(grad_q, run.products.weighted(grad_dots, keys.k))
        run.products.add_transposed(grad_k, grad_dots, run.q)
        run.products.add_transposed(grad_v, weights * run.kept, grad)
    where = keys.places, keys.exists
    return products.by_position(grad_k, *where, work.k), products.by_position(
        grad_v, *where, work.v
    )
