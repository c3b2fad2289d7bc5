"""What travels between ranks."""

import dataclasses

import pytest
import torch

from moe_layers import Exchange, MoEConfig, Shared


def config(**exchange):
    return MoEConfig(16, 8, 8, top_k=3, exchange=Exchange(**exchange))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_token_goes_once_to_each_rank_in_the_compute_dtype(ranks, autocast):
    for rank, found in enumerate(ranks[4].traffic(config(), (4, 1), autocast)):
        tokens, labels, results = found["messages"]
        assert tokens[:2] == results[:2] == (autocast or torch.float32, 16)
        assert tokens[2] == [(found["experts"] // 2 == to).any(1).sum() for to in range(4)]
        assert sum(tokens[2]) < found["experts"].numel()
        sizes = [
            (sum(rows) - rows[rank]) * width * dtype.itemsize
            for dtype, width, rows in (tokens, labels, results)
        ]
        assert found["bytes"] == sum(sizes)
        assert found["seconds"] > 0


@pytest.mark.parametrize("exchange", [{}, {"chunks": 3}, {"ranks_per_node": 2}], ids=str)
def test_counts_cross_to_the_host_once(ranks, exchange):
    assert [found["reads"] for found in ranks[4].traffic(config(**exchange), (4, 1))] == [1] * 4


def test_two_levels_talk_between_equal_local_ranks_and_then_within_a_node(ranks):
    for rank, found in enumerate(ranks[4].traffic(config(ranks_per_node=2), (4, 1))):
        peers = [
            {to for to in range(4) if rows[to]}
            for _, width, rows in found["messages"]
            if width == 16
        ]
        assert peers == [{rank, rank ^ step} for step in (2, 1, 1, 2)]


def test_chunks_travel_while_experts_work_in_both_passes(ranks):
    each_pass = "send wait send work wait send work wait send wait"
    for order in ranks[2].order_of_work(config(chunks=2), (2, 1)):
        assert order == f"{each_pass} {each_pass}"


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("gate", ["none", "residual"])
def test_the_shared_expert_works_while_tokens_travel_in_both_passes(ranks, gate, staged):
    with_shared = dataclasses.replace(config(), shared=Shared(hidden_dim=4, gate=gate))
    for order in ranks[2].order_of_work(with_shared, (2, 1), staged):
        assert order == "send shared wait work send wait send wait work send shared wait"


def test_it_is_the_hop_between_nodes_that_overlaps(ranks):
    with_shared = dataclasses.replace(config(ranks_per_node=2), shared=Shared(hidden_dim=4))
    between_hops = "send wait work send wait"
    forward = f"send shared wait {between_hops} send wait"
    for order in ranks[4].order_of_work(with_shared, (4, 1)):
        assert order == f"{forward} send wait {between_hops} send shared wait"


def test_a_rank_that_needs_no_gradient_still_serves_the_others(ranks):
    empty, *others = ranks[4].with_a_frozen_router_and_an_empty_rank()
    assert empty is None
    assert all(gradient.any() for gradient in others)
