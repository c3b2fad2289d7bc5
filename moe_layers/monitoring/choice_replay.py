"""Replay of `TopK`'s choices for `moe-layers verify`, as `route_replay.py` does for the routers.

The reference run gives the blocks that the other run chose a small bonus, which decides a near tie
and nothing else.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.ops.attention.op import Operands

_SAME_KEYS = 1e-3  # the relative distance of two runs' signatures


class Choices(NamedTuple):
    """One call's. A stream is one key head of one sequence."""

    signatures: Tensor  # [streams, dim], of the keys, which every context rank has whole
    positions: Tensor  # [queries]
    blocks: Tensor  # [streams, queries, n]


def _signatures(k: Tensor) -> Tensor:
    weights = torch.arange(k.shape[2], dtype=torch.float64).cos()
    return weights @ k.detach().flatten(0, 1).to("cpu", torch.float64)


class ChoiceReplay:
    """Give `choose` to each `SparseAttention` as its `choice_hook`."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, ...]] = []
        self.recorded: list[Choices] | None = None  # all ranks' calls in this step, to replay them
        self.ties = 0

    def choose(self, operands: Operands, choose: Callable[[Tensor | None], Tensor]) -> Tensor:
        """`choose` takes the blocks that get the bonus."""
        own, signatures = choose(None), _signatures(operands.k)
        if self.recorded is None:
            positions = torch.cat([torch.arange(*span) for span in operands.sequences().spans])
            self.calls.append((signatures, positions, own.flatten(0, 1).cpu()))
            return own
        theirs = own.flatten(0, 1).to("cpu", copy=True)
        for call in self.recorded:
            distances = (signatures[:, None] - call.signatures).norm(dim=2)
            for ours, other in (
                distances <= _SAME_KEYS * signatures.norm(dim=1)[:, None]
            ).nonzero():
                if call.positions[-1] < theirs.shape[1]:
                    theirs[ours, call.positions] = call.blocks[other]
        found = choose(theirs.view_as(own).to(own.device))
        tipped = (found.sort().values != own.sort().values).any(-1)
        self.ties += int(tipped.sum()) * torch.is_grad_enabled()  # once under recomputation
        return found
