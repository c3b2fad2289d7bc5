"""Choose each query token's key blocks by content, a bounded run of tokens at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.ops.attention import products
from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.selection import Blocks, blocks_of
from moe_layers.kernels.precision import at_least_fp32, no_autocast

_NEAR_TIE = 1e-4  # of the largest score


class Cells(NamedTuple):
    """Each block's keys, pooled. A cell is the mean of the real keys among `pool` places."""

    means: Tensor  # [batch, heads, blocks, cells, width]
    counts: Tensor  # [batch, blocks, cells]

    @staticmethod
    def of(keys: Tensor, places: Tensor, exists: Tensor, pool: int) -> "Cells":
        pooled = products.in_blocks(keys, places, exists).unflatten(3, (-1, pool))
        counts = exists.unflatten(2, (-1, pool)).sum(3)
        sums = pooled.sum(4, dtype=at_least_fp32(keys.dtype))
        return Cells(sums / counts.clamp(min=1)[:, None, :, :, None], counts)


def blocks_in_reach(blocks: Blocks, tokens: slice, causal: bool) -> slice:
    """Those that any of these tokens could see."""
    first, own, end = (column[:, tokens] for column in blocks.on_host)
    return slice(int(first.min()), int(own.max()) + 1 if causal else int(end.max()))


def most_in_reach(blocks: Blocks) -> int:
    return int((blocks.on_host.end - blocks.on_host.first).max())


class _Edge(NamedTuple):
    """Masks, [batch, 1, tokens, columns], for some of the blocks in reach."""

    columns: slice
    hidden: Tensor  # it is not scored
    forced: Tensor


def _edges(
    blocks: Blocks, tokens: slice, reach: slice, causal: bool, local: int, leading: int
) -> list[_Edge]:
    """Between the two edges, every block is an ordinary candidate for all these tokens."""
    inner_start = min(int(blocks.on_host.first[:, tokens].max()) + leading, reach.stop)
    inner_stop = max(int(blocks.on_host.own[:, tokens].min()) + 1 - local, inner_start)
    first, own, end = (column[:, None, tokens, None] for column in blocks.places)
    found = []
    for start, stop in ((reach.start, inner_start), (inner_stop, reach.stop)):
        number = torch.arange(start, stop, device=own.device)
        seen = (first <= number) & (number <= own if causal else number < end)
        forced = seen & (((own - local < number) & (number <= own)) | (number < first + leading))
        # The own block is never scored: its later keys must not change the choice.
        columns = slice(start - reach.start, stop - reach.start)
        found.append(_Edge(columns, ~seen | (number == own), forced))
    return found


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The columns of the highest scores, and whether each is above -inf.

    A tie goes to the later column, which `topk` alone would decide by the row's length.
    """
    bits = scores.view(torch.int32)
    rising = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    numbers = torch.arange(scores.shape[-1], device=scores.device)
    columns = torch.add(numbers, rising, alpha=2**32).topk(min(count, len(numbers))).indices
    return columns, scores.gather(-1, columns) > -torch.inf


@torch.library.custom_op("moe_layers::choose_blocks", mutates_args=())
def choose_blocks(
    q: Tensor, k: Tensor, padding: Tensor | None, documents: Tensor | None, spans: list[int] | None,
    block: int, count: int, local: int, leading: int, causal: bool, scale: float, pool: int,
    by_mean_key: bool, favoured: Tensor | None,
) -> Tensor:  # fmt: skip
    """int32 [batch, key heads, queries, `count`], counted within a document; -1 is none.

    The query's own block, `local` - 1 before it and the first `leading` always count among them.
    With `by_mean_key`, q and k are the attention's own, and `pool` is the block: each head's
    softmax over the other blocks is summed over its group. Otherwise they are an indexer's, which
    has a query for each key head and one key for all, and a block has the score of its best cell.
    The `favoured` blocks, shaped like the result, win a near tie.
    """
    chosen = _unchosen(q, k, count, by_mean_key).fill_(-1)
    if not chosen.numel():
        return chosen
    blocks = blocks_of(Sequences.of(q, k, spans, documents), block, q.device)
    cells = Cells.of(k, *products.key_positions(blocks.starts, block, padding), pool)
    per_token = q.shape[:2].numel() * most_in_reach(blocks) * (block // pool)
    for tokens in products.chunks(q.shape[2], per_token, q.device):
        reach = blocks_in_reach(blocks, tokens, causal)
        edges = _edges(blocks, tokens, reach, causal, local, leading)
        mine = products.by_token(q, k.shape[1], tokens) * (scale if by_mean_key else 1)
        with no_autocast(q.device):
            dots = mine.flatten(2, 3) @ cells.means[:, :, reach].flatten(2, 3).mT
        # [batch, key heads, tokens, heads per key, blocks, cells]
        dots = dots.view(*mine.shape[:4], -1, block // pool)
        is_empty = cells.counts[:, None, None, reach] == 0
        # Without padding, empty cells lie at a document's end, and so in an edge.
        for columns in [edge.columns for edge in edges] if padding is None else [slice(None)]:
            dots[..., columns, :].masked_fill_(is_empty[:, :, :, None, columns], -torch.inf)
        if by_mean_key:
            for edge in edges:
                dots[..., edge.columns, 0].masked_fill_(edge.hidden[:, :, :, None], -torch.inf)
            scores = dots[..., 0].softmax(-1).sum(3)
        else:
            scores = dots[:, 0].amax(-1).transpose(1, 2)
        scores = scores.float().nan_to_num_()
        if padding is not None:
            scores.masked_fill_(is_empty.all(-1), -torch.inf)
        for edge in edges:
            scores[..., edge.columns].masked_fill_(edge.hidden, -torch.inf)
        shift = reach.start - blocks.places.first[:, None, tokens, None]  # column to block
        if favoured is not None:
            numbers = torch.arange(scores.shape[3], device=q.device) + shift
            is_favoured = (favoured[:, :, tokens, :, None] == numbers[:, :, :, None]).any(3)
            scores += is_favoured * scores.nan_to_num(neginf=0).abs().amax(-1, True) * _NEAR_TIE
        for edge in edges:
            scores[..., edge.columns].masked_fill_(edge.forced, torch.inf)
        best, exists = _best(scores, count)
        chosen[:, :, tokens, : best.shape[3]] = torch.where(exists, best + shift, -1)
    return chosen


def _unchosen(q: Tensor, k: Tensor, count: int, by_mean_key: bool) -> Tensor:
    heads = (k if by_mean_key else q).shape[1]
    return q.new_empty(q.shape[0], heads, q.shape[2], count, dtype=torch.int32)


choose_blocks.register_fake(lambda q, k, *rest: _unchosen(q, k, rest[4], rest[-2]))
