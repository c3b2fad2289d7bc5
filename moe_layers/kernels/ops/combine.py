"""Copy tokens into the rows of an exchange, and sum the rows that return.

T tokens of width D; R rows. `slots` is [T, K] int32: the rows of each token, and -1 for none. No
row belongs to two tokens, so each result has one writer. Each of the two kernels is the other's
gradient, and neither is seen by autograd.

A back end is a module with `prepare(device)`, `spread(x, slots, rows)` and
`combine(per_row, slots)`. It gets contiguous tensors that are not empty.
"""

from types import ModuleType

import torch
from torch import Tensor

from moe_layers.kernels import select


def spread(backend: str, x: Tensor, slots: Tensor, rows: int) -> Tensor:
    """Copy each token into its rows.

    Args:
        backend: `auto`, `triton`, `cpp` or `torch`.
        x: [T, D].
        slots: [T, K].
        rows: R, or a bound on it while the count is still on the device.

    Returns:
        [rows, D]. A row that belongs to no token holds anything.
    """
    if rows == 0 or len(x) == 0:
        return x.new_empty(rows, x.shape[1])
    out: Tensor = _module(backend, x, slots).spread(x.contiguous(), slots.contiguous(), rows)
    return out


def combine(backend: str, per_row: Tensor, slots: Tensor) -> Tensor:
    """Sum each token's rows, in at least fp32 and in a fixed order.

    Args:
        backend: As for `spread`.
        per_row: [R, D].
        slots: [T, K].

    Returns:
        [T, D], with zeros for a token without rows.
    """
    if len(per_row) == 0 or len(slots) == 0:
        return per_row.new_zeros(len(slots), per_row.shape[1])
    out: Tensor = _module(backend, per_row, slots).combine(per_row.contiguous(), slots.contiguous())
    return out


def _module(requested: str, like: Tensor, slots: Tensor) -> ModuleType:
    backend = choose_backend(requested, like.device, like.dtype, like.shape[1], slots.shape[1])
    return select.load(backend, "combine")


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, width: int, per_token: int
) -> str:
    """The back end for rows of `width`, `per_token` slots a token. `auto` checks it once."""

    def trial(backend: ModuleType) -> list[Tensor]:
        source, count = torch.Generator().manual_seed(0), 37 * per_token
        rows = count * 3 // 4
        slots = torch.randperm(count, generator=source, device="cpu").view(-1, per_token)
        slots = slots.masked_fill_(slots >= rows, -1).to(device, torch.int32)
        values = torch.randn(count, width, generator=source, device="cpu").to(device, dtype)
        return [
            backend.spread(values[: len(slots)], slots, rows),
            backend.combine(values[:rows], slots),
        ]

    return select.choose(requested, "combine", device, dtype, (width, per_token), trial)
