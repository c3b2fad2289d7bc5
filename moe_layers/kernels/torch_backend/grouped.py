"""Grouped GEMMs over rows that are sorted by expert: R rows, E experts."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_CUDA_GROUPS = 1023


def _has_grouped_mm(rows: Tensor, num_experts: int) -> bool:
    if rows.dtype == torch.float64 or len(rows) == 0:
        return False
    if rows.is_cuda:
        return (
            num_experts <= _MAX_CUDA_GROUPS
            and torch.cuda.get_device_capability(rows.device)[0] >= 8
        )
    return rows.is_cpu or rows.is_meta


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    """Pad the last `dims` dimensions with zeros to the 16 bytes that `grouped_mm` insists on."""
    step = 16 // tensor.element_size()
    pads = [pad for size in tensor.shape[: -dims - 1 : -1] for pad in (0, -size % step)]
    if any(pads):
        return F.pad(tensor, pads)
    # Hosts keep parameters as views into one flat buffer, at any offset.
    return tensor.clone() if tensor.storage_offset() % step else tensor


def rows_times_weights(rows: Tensor, weights: Tensor, offsets: Tensor, transpose: bool) -> Tensor:
    """`rows[r] @ weights[expert of r]`, or its transpose. Unused rows hold anything."""
    width = weights.shape[1 if transpose else 2]
    if _has_grouped_mm(rows, len(weights)):
        padded = _aligned(weights, 2)
        product = F.grouped_mm(
            _aligned(rows, 1), padded.mT if transpose else padded, offs=offsets[1:]
        )
        return product[:, :width]
    product = rows.new_empty(len(rows), width)
    for weight, (start, end) in zip(weights, pairwise(offsets.tolist()), strict=True):
        product[start:end] = rows[start:end] @ (weight.T if transpose else weight)
    return product


def outer_sums(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """[E, left width, right width]: `left.T @ right` over each expert's rows."""
    if not _has_grouped_mm(left, len(offsets) - 1):
        return torch.stack([left[a:b].T @ right[a:b] for a, b in pairwise(offsets.tolist())])
    sums = F.grouped_mm(_aligned(left, 1).T, _aligned(right, 1), offs=offsets[1:])
    # On CUDA, grouped_mm can leave an empty group unwritten.
    idle = offsets.diff() == 0
    return (
        sums[:, : left.shape[1], : right.shape[1]].contiguous().masked_fill_(idle[:, None, None], 0)
    )
