"""Packed documents, found by the token that ends each."""

import torch
from torch import Tensor


def documents_in(tokens: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """Return each token's document, from 0, and its position within it.

    Args:
        tokens: [batch, length], like both results.
        end: the token that ends a document, and belongs to it.
    """
    begins = (tokens == end).long().roll(1, 1)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    begins = begins * (places > 0)
    documents = begins.cumsum(1)
    # Not `cummax`, which ONNX lacks.
    starts = torch.zeros_like(begins).scatter_add(1, documents, begins * places)
    return documents, places - starts.gather(1, documents)
