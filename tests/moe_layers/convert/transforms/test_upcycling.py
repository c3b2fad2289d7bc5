"""From a dense feed-forward to experts, in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.upcycle_gpt2 import experiment
from moe_layers import MoE, MoEConfig, Routing, Shared, upcycle
from support.oracle import FUNCTIONS, relative_error
from support.ranks import Ranks

STEERED = {
    "routing": Routing(score="sigmoid", scale=2.5, bias=True),
    "shared": Shared(hidden_dim=5),
}


def dense_of(activation):
    """Weights of hidden width 12, an input, and their output."""
    rows = 24 if activation == "swiglu" else 12
    w_in, w_out, b_in, b_out, x = map(torch.randn, [(rows, 7), (7, 12), (rows,), (7,), (30, 7)])
    y = F.linear(FUNCTIONS[activation](F.linear(x, w_in, b_in)), w_out, b_out)
    return (w_in, w_out, b_in, b_out), x, y


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize(
    ("hidden", "experts", "k", "more"), [(12, 4, 2, {}), (4, 12, 6, {}), (6, 8, 2, STEERED)]
)
def test_copies_and_whole_sets_of_slices_give_the_dense_output(
    activation, hidden, experts, k, more
):
    dense, x, expected = dense_of(activation)
    config = MoEConfig(7, hidden, experts, k, activation=activation, bias=True, **more)
    out = upcycle(MoE(config), *dense)(x)
    assert relative_error(out.hidden, expected) < 1e-6
    assert (out.stats.tokens_per_expert > 0).sum() > k


def test_on_split_experts():
    dense, x, expected = dense_of("swiglu")
    with Ranks(2, "support.checkpoint_cases") as ranks:
        for layout in ((2, 1), (1, 2)):
            found = ranks.upcycled_output(MoEConfig(7, 6, 6, 4, bias=True), layout, dense, x)
            assert relative_error(found[1], expected) < 1e-6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MoEConfig(7, 5, 4, bias=True), "equal slices"),
        (MoEConfig(7, 4, 4, bias=True), "as many experts"),
        (MoEConfig(7, 12, 4), "bias=False"),
        (MoEConfig(7, 12, 4, bias=True, activation="relu"), r"w_in has shape \[24, 7\]"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        upcycle(MoE(config), *dense_of("swiglu")[0])


def test_the_experiment_of_the_docs_on_a_tiny_gpt2():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=16, n_layer=2, n_head=2))
    sequences = (torch.arange(12) + torch.randint(20, (60, 1))) % 20
    dense, first, *later = dict(experiment(model, sequences, 10, slices=2, lr=0.01)).values()
    assert first == pytest.approx(dense, rel=1e-6)
    assert first > later[0] > later[1]
