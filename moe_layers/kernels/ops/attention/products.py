"""Matmuls between some query tokens and the blocks that they chose, in PyTorch's own ops.

Scores are [batch, key heads, tokens, heads per key, n x block]: each token's chosen blocks side by
side. The choices are sorted by block, so that each matmul is dense.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.kernels.plans.selection import Selection, sort_by_block
from moe_layers.kernels.precision import at_least_fp32

_MOST_PER_TASK = 128


def chunks(tokens: int, per_token: int, device: torch.device) -> Iterator[slice]:
    """Runs of tokens whose tensors, of `per_token` numbers each, have a bounded size."""
    numbers, most = (1 << 21, 256) if device.type == "cpu" else (1 << 26, 4096)
    step = min(max(numbers // max(per_token, 1), 16), most)
    return (slice(at, min(at + step, tokens)) for at in range(0, tokens, step))


def by_token(x: Tensor, key_heads: int, tokens: slice) -> Tensor:
    """[batch, heads, queries, ...] as [batch, key heads, tokens, heads per key, ...], in fp32."""
    own = x[:, :, tokens].unflatten(1, (key_heads, -1)).transpose(2, 3)
    return own.to(at_least_fp32(x.dtype) if x.is_floating_point() else x.dtype)


def capped(scores: Tensor, softcap: float) -> tuple[Tensor, Tensor | float]:
    """The scores under a soft cap, if that is not 0, and their slope."""
    if not softcap:
        return scores, 1.0
    squashed = (scores / softcap).tanh_()
    return squashed * softcap, 1 - squashed.square()


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """total[index] += rows. On each device, the one of the two ways that adds in a fixed order."""
    if total.is_cpu:
        total.index_add_(0, index, rows)
    else:
        total.index_put_((index,), rows, accumulate=True)


def key_positions(starts: Tensor, block: int, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both [batch, blocks, block]: a valid position for each place, and whether a key is there."""
    places = starts[:, :-1, None].long() + torch.arange(block, device=starts.device)
    exists = places < starts[:, 1:, None]
    places = places * exists
    if padding is not None:
        exists &= ~padding.gather(1, places.flatten(1)).view_as(places)
    return places, exists


def in_blocks(keys: Tensor, places: Tensor, exists: Tensor) -> Tensor:
    """[batch, heads, keys, width] as [batch, heads, blocks, block, width], with zeros for none."""
    batch = torch.arange(len(keys), device=keys.device)[:, None, None]
    found = keys.transpose(1, 2)[batch, places].permute(0, 3, 1, 2, 4)
    return found.masked_fill(~exists[:, None, :, :, None], 0)


def by_position(blocks: Tensor, places: Tensor, exists: Tensor, like: Tensor) -> Tensor:
    """The inverse of `in_blocks`, in the shape and dtype of `like`."""
    batch, heads, keys, width = like.shape
    index = places.masked_fill(~exists, keys).view(batch, 1, -1, 1)
    rows = blocks.reshape(batch, heads, -1, width).to(like.dtype)
    found = like.new_zeros(batch, heads, keys + 1, width)
    return found.scatter_(2, index.expand_as(rows), rows)[:, :, :keys].contiguous()


class Products:
    """`keys` below are segments, [batch x key heads x blocks, keys in a block, width]."""

    def __init__(self, selection: Selection) -> None:
        chosen = selection.chosen
        self._shape, self._count = chosen.shape, chosen.numel()
        # As many as a block has on average, so that at most half of the rows are padding.
        per_task = min(max(self._count // selection.segments, 1), _MOST_PER_TASK)
        tasks = sort_by_block(selection, per_task)
        places = tasks.first[:, None] + torch.arange(per_task, device=chosen.device)
        self._segment, self._live = tasks.segment, places < tasks.end[:, None]
        self._choice = tasks.order[places.clamp(max=self._count - 1)]
        # Each choice's row among the tasks' results. A row of zeros follows them, for none.
        rows = torch.full((self._count + 1,), places.numel(), device=chosen.device)
        numbers = torch.arange(places.numel(), device=chosen.device)
        targets = self._choice.masked_fill(~self._live, self._count).flatten()
        self._row = rows.scatter_(0, targets, numbers)[:-1]

    def _sorted(self, x: Tensor, index: Tensor) -> Tensor:
        rows = x.index_select(0, index.flatten()).unflatten(0, index.shape)
        return rows.masked_fill_(~self._live[..., None, None], 0).flatten(1, 2)

    def _of_tokens(self, x: Tensor) -> Tensor:
        return self._sorted(x.flatten(0, 2), self._choice // self._shape[3])

    def _of_scores(self, scores: Tensor) -> Tensor:
        by_choice = scores.unflatten(-1, (self._shape[3], -1)).transpose(3, 4).flatten(0, 3)
        return self._sorted(by_choice, self._choice)

    def _unsorted(self, results: Tensor) -> Tensor:
        """[batch, key heads, tokens, n, heads per key, width]"""
        rows = results.view(self._live.numel(), -1, results.shape[-1])
        return F.pad(rows, (0, 0, 0, 0, 0, 1)).index_select(0, self._row).unflatten(0, self._shape)

    def _of_keys(self, keys: Tensor) -> Tensor:
        return keys.index_select(0, self._segment).to(at_least_fp32(keys.dtype))

    def dots(self, x: Tensor, keys: Tensor) -> Tensor:
        """x @ keys.T"""
        found = self._unsorted(self._of_tokens(x) @ self._of_keys(keys).mT)
        return found.transpose(3, 4).flatten(4)

    def weighted(self, scores: Tensor, keys: Tensor) -> Tensor:
        """scores @ keys"""
        return self._unsorted(self._of_scores(scores) @ self._of_keys(keys)).sum(3)

    def add_transposed(self, total: Tensor, scores: Tensor, x: Tensor) -> None:
        """total += scores.T @ x, where `total` is shaped like the keys."""
        add_rows(total, self._segment, self._of_scores(scores).mT @ self._of_tokens(x))


def of_chosen(table: Tensor, chosen: Tensor) -> Tensor:
    """Of a table [batch, blocks, width], the chosen rows, side by side as the scores are."""
    batch = torch.arange(len(table), device=table.device)[:, None, None, None]
    rows = table[batch, chosen.clamp(min=0).long()]
    return rows.masked_fill_((chosen < 0)[..., None], 0).flatten(3)[:, :, :, None]
