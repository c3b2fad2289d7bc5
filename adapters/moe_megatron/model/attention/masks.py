"""Where documents begin, read from Megatron's masks and `PackedSeqParams`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from moe_layers.attention.dense import Documents, Spans

# Every layer gets the same tensors, and reading one waits for the GPU.
_READ = WeakTensorKeyDictionary()
_ROWS_AT_ONCE = 1024


def _once(tensor: Tensor, key: Any, read: Any) -> Any:
    if tensor.is_inference():  # it has no version to tell a change by
        return read()
    key = (tensor._version, key)
    if (known := _READ.get(tensor)) is None or known[0] != key:
        known = _READ[tensor] = key, read()
    return known[1]


def bounds_of(lengths: Tensor) -> list[int]:
    """The values of a `cu_seqlens`."""
    return list(_once(lengths, None, lengths.tolist))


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


def causal_documents(hidden: Tensor, spans: Spans) -> Documents | None:
    """Where each sequence's documents begin, or None if the mask is not causal per document.

    Args:
        hidden: [batch or 1, 1, queries, keys], True where hidden.
        spans: The positions of the queries among the keys.
    """
    documents: Documents | None = _once(hidden, spans, lambda: _read_documents(hidden, spans))
    return documents
