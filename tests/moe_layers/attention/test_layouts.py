"""The layouts, beside DeepSpeed's."""

import json
import random

import pytest
import torch

from moe_layers import layouts
from support.processes import FIXTURES

CASES = [*map(json.loads, (FIXTURES / "deepspeed_layouts.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["section"]["mode"])
def test_equal_to_deepspeed_but_for_its_glimpses_of_the_future(case):
    theirs = torch.tensor(
        [[[bit == "1" for bit in row] for row in head.split()] for head in case["heads"]]
    )
    layout = layouts.from_deepspeed(case["section"])
    assert torch.equal(
        layout.build(3, theirs.shape[1]), theirs.tril() if layout.unidirectional else theirs
    )


def test_deepspeeds_json_defaults_and_its_example_with_every_key():
    assert layouts.from_deepspeed({}) == layouts.Fixed()
    section = {"mode": "bigbird", "num_local_blocks": 4, "global_block_end_indices": None}
    assert layouts.from_deepspeed({"sparse_attention": section}) == layouts.BigBird(
        num_random_blocks=0
    )


@pytest.mark.parametrize("kind", [layouts.BigBird, layouts.Variable])
@pytest.mark.parametrize("direction", ["bidirectional", "unidirectional"])
def test_random_blocks_come_from_the_layouts_own_seed(kind, direction):
    def build(count=2, **options):
        return kind(
            num_random_blocks=count, attention=direction, different_layout_per_head=True, **options
        ).build(2, 40)

    states = torch.get_rng_state(), random.getstate()
    first = build()
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    torch.manual_seed(9)
    random.seed(9)
    assert torch.equal(build(), first)
    assert not torch.equal(build(seed=1), first)
    assert not torch.equal(*first)
    assert (first ^ build(0)).sum(-1).max() == 2
    assert first.triu(1).any() == (direction == "bidirectional")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layouts.Dense(block=8), r"block=8 .* \(16, 32, 64, 128\)"),
        (lambda: layouts.Dense(attention="causal"), "bidirectional, unidirectional"),
        (lambda: layouts.Fixed(num_global_blocks=3), "a divisor of num_local_blocks"),
        (lambda: layouts.Fixed(num_different_global_patterns=2), "different_layout_per_head"),
        (
            lambda: layouts.Fixed(attention="unidirectional", horizontal_global_attention=True),
            "bidirectional",
        ),
        (lambda: layouts.Variable(local_window_blocks=[2, 0]), "local_window_blocks.*at least 1"),
        (lambda: layouts.Longformer(global_block_end_indices=[1, 2]), "one end above each"),
        (lambda: layouts.Custom(torch.ones(2, 3)), r"shape \[2, 3\]"),
        (lambda: layouts.Custom(torch.eye(2)).build(1, 3), "needs 3 blocks"),
        (lambda: layouts.from_deepspeed({"mode": "big_bird"}), "did you mean bigbird"),
        (lambda: layouts.from_deepspeed({"blocks": 16}), "did you mean block"),
    ],
)
def test_a_bad_layout_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
