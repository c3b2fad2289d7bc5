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
    return begins.cumsum(1), places - (begins * places).cummax(1).values
