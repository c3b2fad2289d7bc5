"""Our dispatcher: an all-to-all to the ranks that hold a token's experts, and one back.

T tokens of width D, k choices each. A token goes once to each node, and within it once to each
rank, that holds a shard of any of its experts. Each of those sends one summed row back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError
from moe_layers.parallel.dispatch.counts import Counts
from moe_layers.parallel.dispatch.path import Path, split_labels
from moe_layers.parallel.dispatch.protocol import Chunk, Received
from moe_layers.parallel.dispatch.topology import Topology, exchange_group
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.dispatch.transfer import Transfer
from moe_layers.parallel.groups import Groups

# `torch.compiler.disable`, without importing the compiler along with this module. Sizes that the
# host reads from the device cannot be in a graph.
_outside_graphs = torch._disable_dynamo


class AllToAll:
    """The default dispatcher for split experts, on `torch.distributed.all_to_all_single`.

    Args:
        config: The layer's. Its `exchange` gives the chunks, and the nodes of a two-level exchange.
        groups: The layer's. They may be of one rank, but must be real process groups.
    """

    def __init__(self, config: MoEConfig, groups: Groups) -> None:
        self.config, self.groups = config, groups
        if exchange_group(groups) is None:
            raise ConfigError("an all-to-all needs process groups: pass Groups.create(...)")
        Topology(config, groups)  # refuses what it cannot run

    @_outside_graphs
    def prepare(
        self, x: Tensor, experts: Tensor, scores: Tensor, traffic: Traffic
    ) -> Sequence[Chunk]:
        """Start to gather all ranks' counts. The host waits for them in the first `start_dispatch`.

        `x`, `experts`, `scores`, `traffic` and the result are as for `Dispatcher.prepare`.
        """
        topology, chunks = Topology(self.config, self.groups), self.config.exchange.chunks
        choices = _split(topology.own_part(experts), chunks)
        mine = torch.stack([topology.count(part) for part in choices])
        counts = Counts(topology, mine, x.requires_grad or scores.requires_grad, traffic)
        # Floats hold experts' numbers exactly, so they travel in one message with the scores.
        labels = torch.cat([scores, experts.to(scores.dtype)], dim=1)
        parts = zip(_split(x, chunks), _split(labels, chunks), strict=True)
        return [
            _Chunk(tensors, Path(topology, self.config.backend, choices[at], counts, at), traffic)
            for at, tensors in enumerate(parts)
        ]


def _split(tensor: Tensor, chunks: int) -> Sequence[Tensor]:
    """Like `tensor_split`, whose backward would fill and add up a whole gradient for each part."""
    size, longer = divmod(len(tensor), chunks)
    return tensor.split([size + (at < longer) for at in range(chunks)]) if chunks > 1 else [tensor]


@dataclass
class _Chunk:
    tensors: Sequence[Tensor]  # the tokens, and their labels: [T, 2k] scores, then experts
    path: Path
    traffic: Traffic

    @_outside_graphs
    def start_dispatch(self) -> None:
        path = self.path
        self._transfer = Transfer(
            path.send_out, path.send_back, self.traffic, self.tensors, path.counts.anyone_needs_grad
        )

    @_outside_graphs
    def finish_dispatch(self) -> Received:
        x, labels = self._transfer.finish()
        scores, experts = split_labels(labels)
        return Received(x, experts - self.path.topology.first_expert, scores, self.path.choices())

    @_outside_graphs
    def start_combine(self, output: Tensor) -> None:
        self._transfer = Transfer(self.path.send_back, self.path.send_out, self.traffic, [output])

    @_outside_graphs
    def finish_combine(self) -> Tensor:
        return self._transfer.finish()[0]
