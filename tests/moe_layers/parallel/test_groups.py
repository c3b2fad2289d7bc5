"""Parallel layouts, initial weights, and loading whole weights."""

import pytest
import torch

from moe_layers import Exchange, Groups, MoE, MoEConfig, clip_grad_norm_, sync_gradients
from support.layouts import on_every_layout, share
from support.oracle import assert_same_bits

CONFIG = MoEConfig(6, 4, 8)


@on_every_layout
def test_rank_0s_seed_gives_the_model_and_a_rank_draws_only_its_experts(
    ranks, size, expert, tensor
):
    torch.manual_seed(0)
    whole = MoE(CONFIG, init=torch.nn.init.normal_).state_dict()
    for rank, (state, drawn) in enumerate(
        ranks[size].weights_when_seeded_by_rank(CONFIG, (expert, tensor))
    ):
        del state["version_stamp"]
        assert_same_bits(state, share(whole, rank, expert, tensor, True))
        assert drawn == 8 * 6 + 8 // expert * 3 * 4 * 6


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (CONFIG, (3, 1), "ranks (4). The nearest that do: expert=4, tensor=1; expert=2, tensor=1"),
        (MoEConfig(6, 4, 6), (4, 1), "num_experts (6). The nearest that do: expert=2, tensor=1"),
        (MoEConfig(6, 5, 8), (2, 2), "hidden_dim (5). The nearest that do: expert=2, tensor=1"),
        (CONFIG, (0, 1), "expert=0 is not allowed"),
        (MoEConfig(6, 4, 8, exchange=Exchange(ranks_per_node=3)), (4, 1), "ranks_per_node=3"),
        (CONFIG, (2, 2, True), "the tensor ranks were given different tokens"),
    ],
)  # fmt: skip
def test_every_rank_refuses(ranks, config, layout, message):
    for refusal in ranks[4].refusal(config, *layout):
        assert message in refusal


def test_one_process_needs_no_process_group():
    groups = Groups.create()
    layer = MoE(CONFIG, groups)
    out = layer(torch.randn(5, 6))
    out.hidden.sum().backward()
    sync_gradients(layer, groups)
    expected = torch.nn.utils.get_total_norm([p.grad for p in layer.parameters()])
    assert clip_grad_norm_(layer, 1.0, groups).item() == pytest.approx(expected.item())
    assert (out.stats.bytes_sent, out.stats.exchange_seconds) == (0, 0)
    with pytest.raises(ValueError, match="torchrun"):
        Groups.create(expert=2)
    with pytest.raises(TypeError, match="pass the module"):
        clip_grad_norm_(layer.parameters(), 1.0)


def test_whole_weights_load_on_any_layout_and_one_ranks_do_not(ranks):
    whole = MoE(CONFIG).state_dict()
    states = ranks[4].load_into(CONFIG, (2, 2), whole)
    for rank, state in enumerate(states):
        assert_same_bits(
            {k: v for k, v in state.items() if "version" not in k}, share(whole, rank, 2, 2, True)
        )
    own, *others = ranks[4].load_into(CONFIG, (2, 2), states[0])
    assert_same_bits(own, states[0])
    assert all("holds only one rank's share" in message for message in others)
    with pytest.raises(ValueError, match="needs all of it"):
        MoE(CONFIG).load_state_dict(states[0])
