"""Dense attention on torch's `scaled_dot_product_attention`, in calls that its fused kernels take.

Documents and windows become several calls, so neither the scores nor a whole mask are kept.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.kernels.exporting import exporting

Spans = Sequence[tuple[int, int]]
Documents = Sequence[Sequence[int]]

_ALIGNMENT = 8  # of a head's width, in the fused kernels
_WINDOW_QUERIES = 512  # in one call, unless the window is longer


def _widen(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def _visible(positions: Tensor, keys: int, window: int | None) -> Tensor:
    behind = positions[:, None] - torch.arange(keys, device=positions.device)
    return behind >= 0 if window is None else (behind >= 0) & (behind < window)


def _aligned_at_the_end(queries: int, keys: int) -> Tensor:
    """A causal mask that the GPU's kernels never build."""
    from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

    mask = causal_lower_right(0, 0)  # its constructor allocates 8 unused bytes for each score
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


def _takes_grouped_heads(q: Tensor, k: Tensor, v: Tensor, masked: bool, dropout: float) -> bool:
    """On a GPU only flash attention does. Without it, torch would keep all the scores."""
    if not q.is_cuda:
        return True
    call = torch.backends.cuda.SDPAParams(q, k, v, None, dropout, False, True)
    return not masked and torch.backends.cuda.can_use_flash_attention(call)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    mask: Tensor | None = None,
    sink: Tensor | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """One call. If `causal`, the queries are the last of the keys' tokens."""
    queries, keys = q.shape[2], k.shape[2]
    if window is not None and window < keys:
        mask = _visible(torch.arange(keys - queries, keys, device=q.device), keys, window)
    if sink is not None:
        k = torch.cat([sink.expand(*k.shape[:2], 1, -1), k], 2)
        v, keys = F.pad(v, (0, 0, 1, 0)), keys + 1
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
    causal = causal and mask is None and queries > 1
    grouped = q.shape[1] != k.shape[1]
    if grouped and not _takes_grouped_heads(q, k, v, mask is not None, dropout):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        grouped = False
    if causal and queries < keys:  # `is_causal` would align them at the first token
        mask, causal = _aligned_at_the_end(queries, keys), False
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def _pieces(spans: Spans, starts: list[int], step: int) -> Iterator[tuple[int, int]]:
    """`spans`, cut where a document begins and after at most `step` tokens."""
    for start, stop in spans:
        inside = starts[bisect.bisect_right(starts, start) : bisect.bisect_left(starts, stop)]
        for first, last in itertools.pairwise([start, *inside, stop]):
            yield from ((at, min(at + step, last)) for at in range(first, last, step))


def _attend_by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Sequence[int],
    spans: Spans,
    window: int | None,
    attend: "functools.partial[Tensor]",
) -> Tensor:
    bounds = sorted({0, *starts, k.shape[2]})
    step = k.shape[2] if window is None else max(window, _WINDOW_QUERIES)
    pieces = list(_pieces(spans, bounds, step))
    # A split has one gradient for all its parts. Each slice would have one of the whole size.
    lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
    keys, values = (x.split(lengths, 2) if len(lengths) > 1 else (x,) for x in (k, v))
    queries = q.split([stop - start for start, stop in pieces], 2) if len(pieces) > 1 else (q,)
    outputs = []
    for own, (start, stop) in zip(queries, pieces, strict=True):
        index = bisect.bisect_right(bounds, start) - 1
        first = 0 if window is None else max(start - bounds[index] - window + 1, 0)
        seen = (x[index][:, :, first : stop - bounds[index]] for x in (keys, values))
        outputs.append(attend(own, *seen, causal=True, window=window))
    return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    spans: Spans,
    scale: float,
    documents: Documents = ((0,),),
    window: int | None = None,
    mask: Tensor | None = None,
    sink_logits: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Softmax attention. A query that sees no key gives zeros.

    Args:
        q: [batch, heads, queries, dim]
        k: [batch, key-value heads, keys, dim]
        v: [batch, key-value heads, keys, any width]
        causal: Whether a query sees no later key.
        spans: The queries' positions among the keys, as (start, stop) ranges.
        scale: Multiplies the scores.
        documents: For each sequence, or one for all, where its documents begin. A query sees
            only its own. Needs `causal`, and no `mask`.
        window: A query sees this many keys, its own included. Needs `causal`.
        mask: [batch or 1, heads or 1, queries or 1, keys], True where visible.
        sink_logits: [heads]. One more score in each softmax, whose value is zero.
        dropout: The share of the probabilities that is dropped.

    Returns:
        [batch, heads, queries, the width of `v`]
    """
    dim, value_dim, sink = q.shape[-1], v.shape[-1], None
    if sink_logits is not None:  # one more column, which is zero in all keys but the sink
        column = (sink_logits / scale).to(q.dtype).view(-1, 1, 1)
        q = torch.cat([q, column.expand(*q.shape[:-1], 1)], -1)
    width = -(-max(q.shape[-1], value_dim) // _ALIGNMENT) * _ALIGNMENT
    q, k, v = (_widen(x, width) for x in (q, k, v))  # the fused kernels want one width
    if sink_logits is not None:
        sink = (torch.arange(width, device=k.device) == dim).to(k.dtype)
    attend = functools.partial(_attend, sink=sink, scale=scale, dropout=dropout)
    if mask is None and causal and exporting():  # one call, for any length
        mask = torch.ones((), dtype=torch.bool, device=q.device)
    if mask is not None or not causal:
        if causal and mask is not None:
            positions = torch.cat([torch.arange(*span, device=q.device) for span in spans])
            mask = mask & _visible(positions, k.shape[2], window)
        out = attend(q, k, v, causal=False, mask=mask)
    elif all(starts == documents[0] for starts in documents):
        out = _attend_by_document(q, k, v, documents[0], spans, window, attend)
    else:
        rows = zip(q.split(1), k.split(1), v.split(1), documents, strict=True)
        out = torch.cat([_attend_by_document(*row, spans, window, attend) for row in rows])
    return out[..., :value_dim]
