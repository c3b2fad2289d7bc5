"""The exchange's copies and sums in PyTorch's ops. Shapes are as in `kernels/ops/combine.py`."""

import torch
from torch import Tensor


def spread(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    tokens = torch.arange(len(x), device=x.device)[:, None].expand_as(slots)
    # Empty slots all land in front of the first row.
    owners = tokens.new_zeros(1 + rows).scatter_(0, slots.flatten().long() + 1, tokens.flatten())
    return x.index_select(0, owners[1:])


def combine(per_row: Tensor, slots: Tensor) -> Tensor:
    gathered = per_row.index_select(0, slots.flatten().clamp(min=0)).view(*slots.shape, -1)
    return gathered.masked_fill_(slots[:, :, None] < 0, 0).sum(1, dtype=per_row.dtype)
