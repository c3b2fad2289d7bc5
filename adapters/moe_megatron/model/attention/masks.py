"""Where documents begin, read from Megatron's masks and `PackedSeqParams`.

All layers get the same tensors, so each function takes the `layer` that asks: only the first reads.
"""

import torch
from torch import Tensor

from moe_layers.attention.dense import Documents, Spans
from moe_layers.kernels.plans.documents import once_per_batch
from moe_layers.options import ConfigError

_ROWS_AT_ONCE = 1024


def bounds_of(lengths: Tensor, layer: object) -> list[int]:
    """The values of a `cu_seqlens`."""
    return list(once_per_batch(lengths, "bounds", lengths.tolist, layer))


def packed_ids(bounds: Tensor, length: int, layer: object) -> Tensor:
    """Document ids [1, `length`] for a `cu_seqlens`."""

    def make() -> Tensor:
        return torch.searchsorted(bounds, torch.arange(length, device=bounds.device), right=True)[
            None
        ]

    return once_per_batch(bounds, ("ids", length), make, layer)


def are_ids(mask: Tensor) -> bool:
    """Whether an `attention_mask` is our script's: each key's document, [batch, keys].

    Unlike Megatron's own, it does not grow with the square of the length.
    """
    return mask.dim() == 2 and mask.dtype == torch.long


def starts_in(ids: Tensor, layer: object) -> Documents:
    """Where each sequence's documents begin, for `ids` [batch, keys]."""

    def read() -> Documents:
        return [[0, *(row.diff().nonzero()[:, 0] + 1).tolist()] for row in ids.cpu()]

    return once_per_batch(ids, "starts", read, layer)


def _read_documents(hidden: Tensor, spans: Spans) -> Documents | None:
    keys = torch.arange(hidden.shape[-1], device=hidden.device)
    positions = torch.cat([keys[start:stop] for start, stop in spans])
    documents = []
    for grid in hidden[:, 0]:
        firsts = []
        for rows, own in zip(
            grid.split(_ROWS_AT_ONCE), positions.split(_ROWS_AT_ONCE), strict=True
        ):
            rows = rows.bool()
            first = own + 1 - (~rows).sum(1)
            if not torch.equal(rows, (keys < first[:, None]) | (keys > own[:, None])):
                return None
            firsts.append(first)
        first = torch.cat(firsts)
        starts = first.unique()
        latest = torch.searchsorted(starts, positions, right=True) - 1
        if not torch.equal(starts[latest], first) or (first > positions).any():
            return None
        documents.append(starts.tolist())
    return documents


def causal_documents(hidden: Tensor, spans: Spans, layer: object) -> Documents | None:
    """Where each sequence's documents begin, or None if the mask is not causal per document.

    Args:
        hidden: [batch or 1, 1, queries, keys], True where hidden.
        spans: The positions of the queries among the keys.
        layer: The one that asks.
    """
    return once_per_batch(
        hidden, ("documents", *spans), lambda: _read_documents(hidden, spans), layer
    )


def document_ids(hidden: Tensor, spans: Spans, layer: object) -> Tensor | None:
    """`causal_documents` as ids [batch or 1, keys], or None for one document in each sequence."""

    def make() -> Tensor | None:
        if (documents := causal_documents(hidden, spans, layer)) is None:
            raise ConfigError(
                "sparse attention takes only a causal attention_mask, whole or per document"
            )
        begins = torch.zeros(len(documents), hidden.shape[-1], dtype=torch.long, device="cpu")
        for row, starts in zip(begins, documents, strict=True):
            row[[*starts]] = 1
        return begins.cumsum(1).to(hidden.device) if begins[:, 1:].any() else None

    return once_per_batch(hidden, ("ids", *spans), make, layer)


def refuse_padding_before_tokens(hidden: Tensor, layer: object) -> None:
    """Of a mask [batch, 1, 1, length]. Causal attention never sees padding that comes last."""

    def has_any() -> bool:
        return bool((hidden[..., :-1].bool() & ~hidden[..., 1:].bool()).any())

    if once_per_batch(hidden, "padding first", has_any, layer):
        raise ConfigError(
            "sparse attention takes padding only at a sequence's end: pad on the right"
        )
