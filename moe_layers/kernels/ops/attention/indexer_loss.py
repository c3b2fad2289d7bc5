"""What an indexer learns from, and how well it chooses, a bounded run of tokens at a time.

The loss is KL(the attention's weights, averaged over a group's heads || the indexer's softmax). Its
gradients are worked out in the same pass, so no scores are kept. Shapes are as in `products`.
"""

from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.ops.attention import products
from moe_layers.kernels.ops.attention.scoring import Cells, blocks_in_reach, most_in_reach
from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.selection import Blocks, Selection, blocks_of
from moe_layers.kernels.precision import at_least_fp32, no_autocast

RECALL_SAMPLES = 64  # queries of each sequence, which are compared with all keys


class _Chosen:
    """Some tokens against their chosen blocks. Keys are [batch, heads, blocks, rows, width]."""

    def __init__(self, selection: Selection) -> None:
        self._products, self._chosen = products.Products(selection), selection.chosen

    def of(self, table: Tensor) -> Tensor:
        return products.of_chosen(table, self._chosen)

    def dots(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._products.dots(x, keys.flatten(0, 2))

    def weighted(self, scores: Tensor, keys: Tensor) -> Tensor:
        return self._products.weighted(scores, keys.flatten(0, 2))

    def add_transposed(self, total: Tensor, scores: Tensor, x: Tensor) -> None:
        self._products.add_transposed(total.flatten(0, 2), scores, x)


class _Every:
    """The same against all the blocks of their documents."""

    def __init__(self, blocks: Blocks, tokens: Any, reach: slice) -> None:
        first, _, end = (column[:, None, tokens, None] for column in blocks.places)
        number = torch.arange(reach.start, reach.stop, device=first.device)
        self._reach, self._is_own = reach, ((first <= number) & (number < end))[..., None]

    def of(self, table: Tensor) -> Tensor:
        rows = table[:, None, None, self._reach]
        return (rows * self._is_own if rows.dtype == torch.bool else rows).flatten(3)[:, :, :, None]

    def _of_keys(self, keys: Tensor) -> Tensor:
        return keys[:, :, self._reach].flatten(2, 3).to(at_least_fp32(keys.dtype))

    def dots(self, x: Tensor, keys: Tensor) -> Tensor:
        return (x.flatten(2, 3) @ self._of_keys(keys).mT).unflatten(2, x.shape[2:4])

    def weighted(self, scores: Tensor, keys: Tensor) -> Tensor:
        return (scores.flatten(2, 3) @ self._of_keys(keys)).unflatten(2, scores.shape[2:4])

    def add_transposed(self, total: Tensor, scores: Tensor, x: Tensor) -> None:
        own = total[:, :, self._reach]
        own += (scores.flatten(2, 3).mT @ x.flatten(2, 3)).view_as(own)


class _Attention:
    """The attention's own weights, worked out again."""

    def __init__(
        self, q: Tensor, k: Tensor, padding: Tensor | None, documents: Tensor | None,
        spans: list[int] | None, block: int, causal: bool, scale: float, softcap: float,
    ) -> None:  # fmt: skip
        self.sequences = Sequences.of(q, k, spans, documents)
        self.blocks = blocks_of(self.sequences, block, q.device)
        self.places, self.exists = products.key_positions(self.blocks.starts, block, padding)
        self._q, self._keys = q, products.in_blocks(k, self.places, self.exists)
        self._causal, self._scale, self._softcap = causal, scale, softcap
        positions = self.blocks.positions.long()
        self.is_real = (
            torch.ones_like(positions, dtype=torch.bool).expand(len(q), -1)
            if padding is None
            else ~padding[:, positions]
        )

    def seen(self, pairs: _Chosen | _Every, tokens: Any, exists: Tensor, at: Tensor) -> Tensor:
        """Which of the keys, or cells, with these last positions a real query sees."""
        seen = pairs.of(exists) & self.is_real[:, None, tokens, None, None]
        if self._causal:
            seen &= pairs.of(at) <= self.blocks.positions[tokens, None, None]
        return seen

    def weights(self, pairs: _Chosen | _Every, tokens: Any) -> Tensor:
        """Averaged over each group's heads. All are 0 for padding."""
        queries = products.by_token(self._q, self._keys.shape[1], tokens) * self._scale
        scores, _ = products.capped(pairs.dots(queries, self._keys), self._softcap)
        hidden = ~self.seen(pairs, tokens, self.exists, self.places)
        weights = scores.add_(torch.where(hidden, -torch.inf, 0)).softmax(-1).mean(3, keepdim=True)
        return weights.masked_fill_(hidden, 0)


@torch.library.custom_op("moe_layers::indexer_loss", mutates_args=())
def _loss_and_gradients(
    index_q: Tensor, index_k: Tensor, chosen: Tensor | None, pool: int, local: int, leading: int,
    q: Tensor, k: Tensor, padding: Tensor | None, documents: Tensor | None,
    spans: list[int] | None, block: int, causal: bool, scale: float, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    total, grad_q, grad_k = (x.zero_() for x in _like_results(index_q, index_k))
    if not q.numel():
        return total, grad_q, grad_k
    attention = _Attention(q, k, padding, documents, spans, block, causal, scale, softcap)
    blocks, heads, temperature = attention.blocks, k.shape[1], index_q.shape[3] ** -0.5
    selection = None if chosen is None else Selection.of(chosen, blocks)
    cells = Cells.of(index_k, attention.places, attention.exists, pool)
    means = cells.means.expand(-1, heads, -1, -1, -1).contiguous()
    # A cell that ends after the query is left out, so the loss never rewards a look at the future.
    lasts = blocks.starts[:, :-1, None] + torch.arange(pool - 1, block, pool, device=q.device)
    numbers = torch.arange(blocks.count, device=q.device)[:, None].expand_as(lasts)
    grad_means = torch.zeros_like(means)
    width = (
        most_in_reach(blocks) * block
        if chosen is None
        else chosen.shape[3] * max(block, q.shape[3])
    )
    for tokens in products.chunks(q.shape[2], q.shape[:2].numel() * width, q.device):
        pairs = (
            _Every(blocks, tokens, blocks_in_reach(blocks, tokens, causal))
            if selection is None
            else _Chosen(selection.of_queries(tokens))
        )
        with no_autocast(q.device):
            hidden = ~attention.seen(pairs, tokens, cells.counts > 0, lasts)
            target = attention.weights(pairs, tokens)
            if pool > 1:
                target = target.unflatten(-1, (-1, pool)).sum(-1).masked_fill_(hidden, 0)
            mass = target.sum(-1, keepdim=True)
            target, weight = target.div_(mass.masked_fill(mass == 0, 1)), torch.ones_like(mass)
            if local or leading:
                first, own, _ = (column[:, None, tokens, None, None] for column in blocks.places)
                at = pairs.of(numbers)
                hidden = hidden | ((own - local < at) & (at <= own)) | (at < first + leading)
                mass = weight = target.masked_fill_(hidden, 0).sum(-1, keepdim=True)
                target.div_(mass.masked_fill(mass == 0, 1))
            hidden = hidden | (mass == 0)
            mine = (products.by_token(index_q, heads, tokens) * temperature).masked_fill_(
                mass == 0, 0
            )
            logs = pairs.dots(mine, means).masked_fill_(hidden, -torch.inf).log_softmax(-1)
            grad = logs.exp().sub_(target).mul_(weight).masked_fill_(hidden, 0)
            own_logs = target.clamp(min=torch.finfo(target.dtype).tiny).log_()
            total += own_logs.sub_(logs.masked_fill_(hidden, 0)).mul_(target).mul_(weight).sum()
            grad_q[:, :, tokens] = pairs.weighted(grad, means)[:, :, :, 0] * temperature
            pairs.add_transposed(grad_means, grad, mine)
    per_key = (grad_means.sum(1) / cells.counts.clamp(min=1)[..., None]).repeat_interleave(pool, 2)
    grad_k += products.by_position(per_key[:, None], attention.places, attention.exists, grad_k)
    return total, grad_q, grad_k


def _like_results(index_q: Tensor, index_k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients are fp32, as they have yet to be divided by the number of tokens."""
    total = index_q.new_empty((), dtype=at_least_fp32(index_q.dtype))
    return total, total.new_empty(index_q.shape), total.new_empty(index_k.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
    return *(own * grad for own in ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 2)


_loss_and_gradients.register_fake(_like_results)
_loss_and_gradients.register_autograd(_differentiate, setup_context=_remember)


def summed_loss(*arguments: Any) -> Tensor:
    """Over the real queries and the key heads. Without `chosen`, it covers every key.

    It leaves out a query's `local` and `leading` blocks, and weighs it by its attention elsewhere.
    """
    total: Tensor = _loss_and_gradients(*arguments)[0]
    return total


@torch.library.custom_op("moe_layers::selection_recall", mutates_args=())
def summed_recall(
    chosen: Tensor, q: Tensor, k: Tensor, padding: Tensor | None, documents: Tensor | None,
    spans: list[int] | None, block: int, causal: bool, scale: float, softcap: float,
) -> Tensor:  # fmt: skip
    """[2]: dense attention's weight in the chosen blocks and in all, for evenly spaced queries."""
    totals = _like_recall(chosen).zero_()
    if not q.numel():
        return totals
    attention = _Attention(q, k, padding, documents, spans, block, causal, scale, softcap)
    blocks, done, samples = attention.blocks, 0, []
    step = k.shape[2] // RECALL_SAMPLES | 1  # odd, to meet every place in a block
    for start, end in attention.sequences.spans:
        if (first := start + (step // 2 - start) % step) < end:
            samples.append(torch.arange(first, end, step, device=q.device) + (done - start))
        done += end - start
    selection = Selection.of(chosen, blocks)
    sampled = torch.cat(samples) if samples else blocks.positions[:0]
    for part in products.chunks(len(sampled), q.shape[:2].numel() * k.shape[2], q.device):
        tokens = sampled[part]
        with no_autocast(q.device):
            weights = attention.weights(_Every(blocks, tokens, slice(0, blocks.count)), tokens)
        by_block, own = (
            weights[:, :, :, 0].unflatten(-1, (-1, block)).sum(-1),
            selection.chosen[:, :, tokens],
        )
        found = by_block.gather(-1, own.clamp(min=0).long()).masked_fill_(own < 0, 0)
        totals += torch.stack([found.sum(), by_block.sum()])
    return totals


def _like_recall(chosen: Tensor, *_: Any) -> Tensor:
    return chosen.new_empty(2, dtype=torch.float32)


summed_recall.register_fake(_like_recall)
