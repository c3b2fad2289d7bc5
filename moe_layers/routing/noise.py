"""Random numbers for routing, from the device's own generator, which recomputation rewinds."""

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.kernels.precision import at_least_fp32
from moe_layers.parallel.groups import Groups


class RandomSource:
    """Ranks that hold the same tokens get the first one's numbers, however they are seeded."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def _agreed(self, numbers: Tensor) -> Tensor:
        if self._groups.shares_tokens:
            dist.broadcast(numbers, group=self._groups.tensor, group_src=0)
        return numbers

    def uniform(self, like: Tensor) -> Tensor:
        dtype = at_least_fp32(like.dtype)
        return self._agreed(torch.rand(like.shape, dtype=dtype, device=like.device))

    def normal(self, like: Tensor) -> Tensor:
        return self._agreed(torch.randn(like.shape, dtype=like.dtype, device=like.device))

    def gumbel(self, like: Tensor) -> Tensor:
        return -(-self.uniform(like).clamp(min=1e-30).log()).log()


Dice = RandomSource  # the released name, which programs and pickled layers hold


def jittered(x: Tensor, width: float, source: RandomSource) -> Tensor:
    """In fp32: within 0.01 of 1, bf16 has only four numbers."""
    return x * (1 + width * (2 * source.uniform(x) - 1))


def straight_through(numbers: Tensor, logits: Tensor) -> Tensor:
    """`numbers`, whose gradient goes to `logits`. Logits that are not finite still show."""
    return numbers + (logits - logits.detach())


def skipped_at_random(scores: Tensor, source: RandomSource) -> Tensor:
    """[T, k] bool. A choice after the first is taken with a probability of twice its score."""
    later = torch.arange(scores.shape[1], device=scores.device) > 0
    return later & (source.uniform(scores) >= 2 * scores)


def output_mask(scores: Tensor, rate: float, source: RandomSource | None) -> Tensor:
    """[T, k] zeros and ones; without a source, their mean."""
    if source is None:
        return torch.full_like(scores, 1 - rate)
    return (source.uniform(scores) >= rate).to(scores.dtype)
