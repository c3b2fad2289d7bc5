"""What travels between ranks."""

import pytest
import torch

from moe_layers import Exchange, MoEConfig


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


def test_two_levels_talk_within_a_node_and_then_between_equal_seats(ranks):
    for rank, found in enumerate(ranks[4].traffic(config(ranks_per_node=2), (4, 1))):
        peers = [
            {to for to in range(4) if rows[to]}
            for _, width, rows in found["messages"]
            if width == 16
        ]
        assert peers == [{rank, rank ^ 1}, {rank, rank ^ 2}] * 2


def test_chunks_travel_while_experts_work_in_both_passes(ranks):
    forward = "send send work send work send"
    for order in ranks[2].order_of_work(config(chunks=2), (2, 1)):
        assert order == f"{forward} {forward}"


def test_a_rank_that_needs_no_gradient_still_serves_the_others(ranks):
    empty, *others = ranks[4].with_a_frozen_router_and_an_empty_rank()
    assert empty is None
    assert all(gradient.any() for gradient in others)
