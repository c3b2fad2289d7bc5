"""Which of a rank's bytes stay in its node, and which leave it.

torchrun gives a node consecutive ranks. Both hosts number them with the tensor ranks innermost,
then context, data and pipeline; for the experts, expert-tensor, expert, replica and pipeline.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

from moe_layers import MoEConfig
from moe_recipes.hosts.costs import all_reduce, chance_of_a_hit
from moe_recipes.recipe.schema import Parallel


class Group(NamedTuple):
    """A kind of process group: `size` ranks that lie `stride` apart."""

    stride: int
    size: int


class Groups(NamedTuple):
    """Those of a parallel layout. The first five are in the order of `costs.Sent`."""

    tensor: Group
    context: Group
    pipeline: Group
    data: Group  # with the context ranks, which hold the same dense weights
    replica: Group
    exchange: Group  # of the experts' all-to-all


def groups_of(parallel: Parallel, splits_sequences: bool) -> Groups:
    """Return the groups of a `parallel` layout. `splits_sequences` is the `Host`'s."""
    tensor, stage = parallel.tensor, parallel.ranks // parallel.pipeline
    experts = parallel.expert * parallel.expert_tensor_size
    return Groups(
        Group(1, tensor),
        Group(tensor, parallel.context),
        Group(stage, parallel.pipeline),
        Group(tensor, stage // tensor),
        Group(experts, stage // experts),
        Group(1, experts) if splits_sequences else Group(tensor, parallel.expert),
    )


@functools.cache
def in_one_node(group: Group, per_node: int) -> int:
    """Return the fewest ranks that any such `group` has in one of its nodes. All wait for those."""
    stride, size = group
    if stride >= per_node:
        return 1
    span = stride * size
    ranks = range(math.lcm(span, per_node))  # after which the pattern repeats
    return min(Counter((at // per_node, at // span, at % stride) for at in ranks).values())


def leaving_a_ring(group: Group, per_node: int) -> float:
    """Return the share of a ring's or a pipeline's bytes that goes between nodes.

    A ring leaves each node once, and the node's members share out the links for that.
    """
    near = in_one_node(group, per_node)
    return 0.0 if near == group.size else 1 / near


@functools.cache
def _chance_within_groups(experts: int, held: int, choices: int, groups: int, chosen: int) -> float:
    """As `chance_of_a_hit`, where a token first chooses some of the experts' groups."""
    size = experts // groups
    touched, each = -(-held // size), min(held, size)
    return sum(
        math.comb(touched, hit) * math.comb(groups - touched, chosen - hit)
        * chance_of_a_hit(chosen * size, hit * each, choices)
        for hit in range(1, min(touched, chosen) + 1)
    ) / math.comb(groups, chosen)  # fmt: skip


def exchanged(
    moe: MoEConfig,
    ranks_per_node: int | None,
    parallel: Parallel,
    splits_sequences: bool,
    per_node: int,
    number_bytes: int,
) -> tuple[float, float]:
    """Return a token's bytes within and between nodes, in one pass through one MoE layer.

    Args:
        moe: the layer.
        ranks_per_node: stands for that of `moe.exchange`, and makes two hops of one.
        parallel: the layout.
        splits_sequences: the `Host`'s. Otherwise tensor ranks have the same tokens.
        per_node: the devices in a node.
        number_bytes: of an activation.
    """
    stride, ranks = groups_of(parallel, splits_sequences).exchange
    sharing = 1 if splits_sequences else parallel.tensor
    together = min(ranks_per_node or ranks, ranks)
    nodes, routing = ranks // together, moe.routing

    def chance(holders: int) -> float:
        held = moe.num_experts // min(holders, parallel.expert)
        return _chance_within_groups(
            moe.num_experts, held, moe.top_k, routing.groups, routing.top_groups
        )

    row = moe.expert_dim * number_bytes
    both_ways = 2 * row + 8 * moe.top_k  # with the choices and their scores
    # The bytes for each other member of a group.
    hops = [(Group(stride, together), chance(ranks) * nodes * both_ways)]
    if nodes > 1:  # tensor ranks that share their tokens each send a part, and swap what arrives
        hops = [(group, size / sharing) for group, size in hops]
        hops.append((Group(stride * together, nodes), chance(nodes) * both_ways / sharing))
        hops.append((Group(1, sharing), chance(ranks) * ranks * both_ways / sharing))
    summed = 0.0 if nodes > 1 else all_reduce(row, sharing)
    between = summed * leaving_a_ring(Group(1, sharing), per_node)
    within = summed - between
    for group, size in hops:
        near = in_one_node(group, per_node)
        within, between = within + size * (near - 1), between + size * (group.size - near)
    return within, between
