"""Dropout as a pure function of a row's random key and the column.

Backward works the mask out again instead of storing it, and every back end gets the same one.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
COLUMN_STEP = 0x61C88647
MIXERS = (0x21F0AAAD, 0x735A2D97)


def draw_keys(like: Tensor, first_column: int = 0) -> Tensor:
    """One key per element, from the device's own generator, which recomputation rewinds.

    A rank that holds the columns from `first_column` on gets those columns of the same mask.
    """
    keys = torch.randint(-(2**31), 2**31, like.shape, device=like.device, dtype=torch.int32)
    return (keys.long() + first_column * COLUMN_STEP).int() if first_column else keys


def threshold(rate: float) -> int:
    """A unit is dropped when its 24 random bits are below this."""
    return int(rate * 2**24)


def multipliers(keys: Tensor, columns: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
    """0 or `1 / (1 - rate)`, for `keys` broadcast against `columns`."""
    bits = (keys.long() + columns * COLUMN_STEP) & _WORD
    bits = (bits ^ (bits >> 16)) * MIXERS[0] & _WORD
    bits = (bits ^ (bits >> 15)) * MIXERS[1] & _WORD
    return (bits >> 8 >= threshold(rate)).to(dtype) / (1 - rate)
