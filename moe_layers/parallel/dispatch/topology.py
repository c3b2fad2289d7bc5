"""Which ranks a token visits. T tokens with k choices each; W ranks in N nodes of L.

A token takes up to three hops, each an all-to-all that delivers it at most once to a rank:

1. Between nodes: to each node that holds any of its experts, to the rank with the sender's local
   rank.
2. Within that node: to each rank that holds a shard of any of them. On one node, this is all.
3. Tensor ranks that hold the same tokens each take a part of them through those hops, and then
   give each other what arrived.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layers.config import MoEConfig
from moe_layers.kernels.plans.experts import count_per_expert
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import Group, Groups, rank_in, size_of


def exchange_group(groups: Groups) -> Group:
    """The ranks between which tokens move."""
    return groups.expert if groups.expert_and_tensor is None else groups.expert_and_tensor


class Level(enum.Enum):
    BETWEEN_NODES = enum.auto()
    WITHIN_NODE = enum.auto()
    TENSOR_RANKS = enum.auto()


class Hop(NamedTuple):
    """One all-to-all: the rows for, and from, each rank of `group`."""

    level: Level
    group: Group
    sent: list[int]
    received: list[int]

    def reversed(self) -> "Hop":
        """The way back."""
        return self._replace(sent=self.received, received=self.sent)


class Topology:
    """This rank's place in the exchange of a layer with this `config` and these `groups`."""

    def __init__(self, config: MoEConfig, groups: Groups) -> None:
        self.group = exchange_group(groups)
        self._ranks, self._rank = size_of(self.group), rank_in(self.group)
        self._per_node = min(config.exchange.ranks_per_node or self._ranks, self._ranks)
        if self._ranks % self._per_node:
            raise ConfigError(
                f"exchange.ranks_per_node={self._per_node} is not allowed: "
                f"use a divisor of the {self._ranks} ranks that exchange tokens"
            )
        self._nodes = self._ranks // self._per_node
        self._node, self._local = divmod(self._rank, self._per_node)
        # Under sequence parallelism, each holder of some experts is several neighbouring ranks.
        self._holders = size_of(groups.expert)
        self._copies, self._experts = self._ranks // self._holders, config.num_experts
        self._per_holder = self._experts // self._holders
        self.first_expert = self._rank // self._copies * self._per_holder
        self.tensor_group = groups.tensor if groups.shares_tokens and self._nodes > 1 else None
        within_node = self._per_node > 1 or self._nodes == 1
        needed = (self._nodes > 1, within_node, self.tensor_group is not None)
        self.levels = [level for level, taken in zip(Level, needed, strict=True) if taken]

    def own_part(self, experts: Tensor) -> Tensor:
        """The [T, k] choices, without those of the tokens that another tensor rank sends."""
        if self.tensor_group is None:
            return experts
        senders = torch.arange(len(experts), device=experts.device) % size_of(self.tensor_group)
        return experts.masked_fill(senders[:, None] != rank_in(self.tensor_group), self._experts)

    def _to_ranks(self, experts: Tensor) -> Tensor:
        """[T, N, L] bool: the ranks that need each token."""
        wanted = experts.new_zeros(len(experts), self._holders + 1, dtype=torch.bool)
        wanted.scatter_(1, experts // self._per_holder, True)  # the last column is no expert
        wanted = wanted[:, :-1, None].expand(-1, -1, self._copies)
        return wanted.reshape(len(experts), self._nodes, self._per_node)

    def count(self, experts: Tensor) -> Tensor:
        """[3, W]: for each rank, its node's tokens, its own tokens, and its choices."""
        wanted = self._to_ranks(experts)
        of_nodes = wanted.any(2, keepdim=True).sum(0).expand(-1, self._per_node)
        choices = count_per_expert(experts // self._per_holder, self._holders)
        of_holders = choices[:, None].expand(-1, self._copies)
        return torch.stack([one.flatten() for one in (of_nodes, wanted.sum(0), of_holders)])

    def slots(self, level: Level, experts: Tensor) -> Tensor:
        """[T, K] int32: each token's rows in that hop's message, and -1 for none."""
        if level is Level.TENSOR_RANKS:
            wanted = experts.new_ones(len(experts), size_of(self.tensor_group), dtype=torch.bool)
            return _number_rows(wanted, wanted.shape[1])
        wanted = self._to_ranks(experts)
        wanted = wanted.any(2) if level is Level.BETWEEN_NODES else wanted[:, self._node]
        return _number_rows(wanted, experts.shape[1] * self._copies)

    def hops(self, counts: Tensor) -> list[Hop]:
        """One for each level. `counts` is every rank's `count`, [W, tensor ranks or 1, 3, W]."""
        part, grid = rank_in(self.tensor_group), (self._nodes, self._per_node) * 2
        # Both are [from node, from local rank, to node, to local rank].
        to_nodes, to_ranks = (counts[:, part, kind].reshape(grid) for kind in (0, 1))
        node, local = self._node, self._local

        def hop(level: Level) -> Hop:
            if level is Level.TENSOR_RANKS:
                arrived = counts[:, :, 1, self._rank].sum(0).tolist()
                return Hop(level, self.tensor_group, [arrived[part]] * len(arrived), arrived)
            sizes = counts.new_zeros(2, *grid[:2])
            if level is Level.BETWEEN_NODES:
                rows = to_nodes[:, local, :, local]
                sizes[0, :, local], sizes[1, :, local] = rows[node], rows[:, node]
            else:
                rows = to_ranks[:, :, node].sum(0)
                sizes[0, node], sizes[1, node] = rows[local], rows[:, local]
            return Hop(level, self.group, *sizes.flatten(1).tolist())

        return [hop(level) for level in self.levels]

    def choices_here(self, counts: Tensor) -> int:
        """How many choices name this rank's experts. `counts` is as for `hops`."""
        return int(counts[:, :, 2, self._rank].sum())


def _number_rows(wanted: Tensor, most: int) -> Tensor:
    """Slots for [T, destinations] bool, `most` a token. A running count takes a sort's place."""
    counted = wanted.T.flatten().cumsum(0, dtype=torch.int32).view(wanted.T.shape).T
    slots = counted * wanted - 1
    if wanted.shape[1] > most:  # close the gaps, which the kernels would have to step through
        places = wanted.cumsum(1) * wanted
        slots = slots.new_full((len(slots), 1 + most), -1).scatter_(1, places, slots)[:, 1:]
    return slots.contiguous()
