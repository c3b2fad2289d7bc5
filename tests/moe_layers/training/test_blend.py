import random

import pytest

from moe_layers import ConfigError
from moe_layers.training.blend import BlendOrder


@pytest.mark.parametrize("start", [0, 999_800, 10**12])
def test_every_stretch_has_the_shares_and_no_sample_is_skipped(start):
    draw = random.Random(start)
    order = BlendOrder(weights := [draw.uniform(0.01, 5) for _ in range(4)])
    counts = before = order.drawn(start)
    for taken in range(1, 500):
        corpus, place = order[start + taken - 1]
        assert place == counts[corpus]
        counts = [count + (at == corpus) for at, count in enumerate(counts)]
        for now, then, weight in zip(counts, before, weights, strict=True):
            assert abs(now - then - taken * weight / sum(weights)) < 3
    assert counts == order.drawn(start + 499)


def test_the_order_that_stored_runs_depend_on():
    order = BlendOrder([5, 3, 2])
    assert [order[at][0] for at in range(10)] == [0, 1, 2, 0, 0, 1, 0, 2, 1, 0]


def test_a_corpus_that_would_never_be_drawn_is_refused():
    with pytest.raises(ConfigError, match="would never be drawn"):
        BlendOrder([1, 1e-7])
