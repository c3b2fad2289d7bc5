"""Context parallelism: which tokens a rank has, and everyone's keys and values in order."""

import itertools
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from moe_layers.attention.dense import Spans
from moe_layers.options import ConfigError


def zigzag(bounds: list[int], rank: int, size: int) -> Spans:
    """Megatron cuts each sequence into 2 x `size` chunks, and deals them from both ends."""
    spans = []
    for start, stop in itertools.pairwise(bounds):
        chunk, rest = divmod(stop - start, 2 * size)
        if rest:
            raise ConfigError(
                f"a sequence of {stop - start} tokens cannot be split over "
                f"--context-parallel-size {size}: pad it to a multiple of {2 * size}"
            )
        for index in (rank, 2 * size - 1 - rank):
            spans.append((start + index * chunk, start + (index + 1) * chunk))
    return spans


def gather(key: Tensor, value: Tensor, bounds: list[int], group: Any) -> tuple[Tensor, Tensor]:
    """All-gather along the sequence, in one call. The gradient is a reduce-scatter."""
    both = tensor_parallel.gather_from_sequence_parallel_region(
        torch.cat([key, value], -1), group=group
    )
    dealt = [span for rank in range(group.size()) for span in zigzag(bounds, rank, group.size())]
    chunks = both.split([stop - start for start, stop in dealt])
    ordered = torch.cat([chunks[i] for i in sorted(range(len(dealt)), key=dealt.__getitem__)])
    return ordered[..., : key.shape[-1]], ordered[..., key.shape[-1] :]
