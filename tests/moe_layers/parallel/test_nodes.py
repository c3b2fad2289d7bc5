"""The exchange between nodes, on eight ranks."""

import dataclasses

import pytest

from moe_layers import Capacity, Exchange, Losses, MoEConfig, Shared
from support import exchange_cases
from support.layouts import share
from support.oracle import assert_close, assert_same_bits, layer_results
from support.ranks import Ranks

WIDTH, EXPERTS = 48, 64
FINE = MoEConfig(WIDTH, 8, EXPERTS, 8, losses=Losses(balance=0))
EXTRAS = {
    "top_k": 3,
    "bias": True,
    "capacity": Capacity(0.8),
    "shared": Shared(hidden_dim=4, gate="residual"),
}
UNEVEN = (31, 0, 2, 40, 0)


@pytest.fixture(scope="module")
def eight_ranks():
    with Ranks(8, "support.exchange_cases") as ranks:
        yield ranks


def config(per_node, chunks=1, **options):
    exchange = Exchange(chunks=chunks, ranks_per_node=per_node)
    return dataclasses.replace(FINE, exchange=exchange, **options)


def crossing(found, messages, node_size, width=None):
    """What each rank sent to other nodes: rows of that `width`, or else bytes."""
    return [
        sum(
            rows * (4 * columns if width is None else columns == width)
            for columns, by_rank in one[messages]
            for to, rows in by_rank.items()
            if to // node_size != rank // node_size
        )
        for rank, one in enumerate(found)
    ]


def test_bytes_between_two_nodes_of_four_fall_by_more_than_half(eight_ranks):
    flat, by_node = (eight_ranks.step(config(size), (8, 1, False), (64,)) for size in (None, 4))
    for messages in ("forward", "backward"):
        assert sum(crossing(by_node, messages, 4)) < 0.4 * sum(crossing(flat, messages, 4))
    between, all_sent = crossing(by_node, "forward", 4), crossing(by_node, "forward", 1)
    assert [one["bytes"] for one in by_node] == [
        (sent - far, far, sent) for far, sent in zip(between, all_sent, strict=True)
    ]
    assert [one["bytes"] for one in flat] == [(n, 0, n) for n in crossing(flat, "forward", 1)]


CASES = {  # the config, (expert, tensor, sequence parallelism), and the processes of a node
    "2 x 4": (config(4), (8, 1, False), 4),
    "4 x 2, with everything": (config(2, 3, **EXTRAS), (8, 1, False), 2),
    "a node each": (config(1, top_k=2, backend="torch"), (8, 1, False), 1),
    "shared tokens": (config(2, 2, **EXTRAS), (4, 2, False), 4),
    "shared tokens, one expert rank a node": (config(1), (2, 4, False), 4),
    "sequence parallel": (config(4, 2, **EXTRAS), (4, 2, True), 4),
    "sequence parallel, an expert on two nodes": (config(2, top_k=1), (2, 4, True), 2),
}


@pytest.mark.parametrize(("config", "layout", "node_size"), CASES.values(), ids=CASES)
def test_a_token_crosses_once_and_results_are_those_of_one_process(
    eight_ranks, config, layout, node_size
):
    found, (expert, tensor, sequence_parallel) = eight_ranks.step(config, layout, UNEVEN), layout
    sharing = 1 if sequence_parallel else tensor
    layer = exchange_cases.seeded_layer(config)
    alone = [
        layer_results(layer, *exchange_cases.batch(config, number, UNEVEN))
        for number in range(8 // sharing)
    ]
    summed = {name: sum(one[name] for one in alone) for name in alone[0] if "experts." in name}
    for rank, one in enumerate(found):
        assert_same_bits(*one["results"])
        shard = share(summed, rank, expert, tensor, config.gated)
        scaled = {name: one["scale"] * gradient for name, gradient in shard.items()}
        assert_close(one["results"][0], alone[rank // sharing] | scaled)

    needed = sum(
        len(
            {
                (choice * expert // EXPERTS * tensor + part) // node_size
                for choice in choices
                for part in range(tensor)
                if choice < EXPERTS
            }
            - {rank // node_size}
        )
        for rank in range(0, 8, sharing)
        for choices in found[rank]["experts"].tolist()
    )
    assert needed > 0
    for messages in ("forward", "backward"):  # once there, and once back
        assert sum(crossing(found, messages, node_size, WIDTH)) == 2 * needed
    assert [one["bytes"][1] for one in found] == crossing(found, "forward", node_size)
