"""Context parallelism: each rank has some tokens of every sequence, and needs all the keys."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.kernels.plans.recent import Recent
from moe_layers.parallel.groups import Group
from moe_layers.parallel.sizes import zigzag

_orders = Recent()


class Split(NamedTuple):
    """How tokens are dealt to the ranks of `group`. Tensors are [batch, heads, tokens, width]."""

    group: Group
    bounds: tuple[int, ...]  # of the parts that are each dealt in zigzag: 0, ..., the whole length

    def spans(self) -> list[tuple[int, int]]:
        """This rank's ranges of tokens."""
        return zigzag(self.bounds, self.group.rank(), self.group.size())

    def _order(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The positions of all ranks' tokens, rank after rank, and the inverse of that."""
        size = self.group.size()

        def make() -> tuple[Tensor, Tensor]:
            dealt = [span for rank in range(size) for span in zigzag(self.bounds, rank, size)]
            positions = torch.cat([torch.arange(*span) for span in dealt])
            return positions.to(device), positions.argsort().to(device)

        return _orders.get((self.bounds, size, device), make)

    def gather(self, *own: Tensor) -> tuple[Tensor, ...]:
        """The whole sequences in order, by one all-gather. No gradient passes."""
        sent = torch.cat([x.detach().permute(2, 0, 1, 3) for x in own], -1).contiguous()
        received = sent.new_empty(self.bounds[-1], *sent.shape[1:])
        dist.all_gather_into_tensor(received, sent, self.group)
        return _apart(received.index_select(0, self._order(sent.device)[1]), own)

    def scatter_sums(self, *whole: Tensor) -> tuple[Tensor, ...]:
        """The transpose of `gather`: all ranks' gradients for this rank's tokens."""
        sent = torch.cat([x.permute(2, 0, 1, 3) for x in whole], -1)
        sent = sent.index_select(0, self._order(sent.device)[0]).contiguous()
        received = sent.new_empty(len(sent) // self.group.size(), *sent.shape[1:])
        dist.reduce_scatter_tensor(received, sent, group=self.group)
        return _apart(received, whole)


def _apart(joined: Tensor, like: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return joined.permute(1, 2, 0, 3).split([x.shape[3] for x in like], -1)


class GatherTokens(torch.autograd.Function):
    """`Split.gather` with a gradient."""

    @staticmethod
    def forward(ctx: Any, split: Split, own: Tensor) -> Tensor:
        ctx.split = split
        return split.gather(own)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.split.scatter_sums(grad)[0]
