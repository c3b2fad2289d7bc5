"""A benchmark's step in a CUDA graph."""

import pytest
import torch

from moe_recipes.bench import race, timing


@pytest.mark.gpu
def test_a_captured_step_follows_its_input():
    x = torch.randn(9, device="cuda", requires_grad=True)
    replay = timing.captured(race.differentiating(x.square, [x], torch.ones_like(x)))
    x.detach().fill_(3)
    assert [result.tolist() for result in replay()] == [9 * [9], 9 * [6]]
