"""Context parallelism for the dense attention: everyone's keys and values in order."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from moe_layers.parallel.sizes import zigzag


def gather(key: Tensor, value: Tensor, bounds: list[int], group: Any) -> tuple[Tensor, Tensor]:
    """All-gather along the sequence, in one call. The gradient is a reduce-scatter."""
    both = tensor_parallel.gather_from_sequence_parallel_region(
        torch.cat([key, value], -1), group=group
    )
    dealt = [span for rank in range(group.size()) for span in zigzag(bounds, rank, group.size())]
    chunks = both.split([stop - start for start, stop in dealt])
    ordered = torch.cat([chunks[i] for i in sorted(range(len(dealt)), key=dealt.__getitem__)])
    return ordered[..., : key.shape[-1]], ordered[..., key.shape[-1] :]
