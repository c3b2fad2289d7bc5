"""`sync_gradients` and `clip_grad_norm_`."""

import pytest
import torch

from support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, "support.parallel_cases") as two, Ranks(4, "support.parallel_cases") as four:
        yield {2: two, 4: four}


@pytest.mark.parametrize("size", [2, 4])
def test_the_norm_adds_the_ranks_squares_and_counts_replicas_once(ranks, size):
    norms, clipped = zip(*ranks[size].norm_of_known_gradients(), strict=True)
    assert norms == pytest.approx([10.954451] * size)
    assert clipped[:2] == pytest.approx([20**0.5 / 10.954451, 10 / 10.954451])


def test_mixed_dtypes_and_sparse_and_missing_gradients(ranks):
    for gradients, reductions, norm in ranks[4].mixed_gradients():
        for number in range(10):
            assert gradients[f"dense.{number}"].tolist() == [[2.5 * i for i in range(6)]] * 4
        assert gradients["sparse.weight"].is_sparse
        assert gradients["sparse.weight"].to_dense()[:, 0].tolist() == [0.75, 0.5, 0.25] + [0] * 6
        assert gradients["sometimes_sparse.weight"][:, 0].tolist() == [0.5] * 4 + [0.25] * 5
        assert gradients["rare"].tolist() == [0.25, 0.25]
        assert gradients.pop("unused") is None
        assert 5 < reductions < 12, "in buckets, of a limited size"
        squares = sum(
            gradient.to_dense().double().square().sum() for gradient in gradients.values()
        )
        assert norm.item() == pytest.approx(squares.sqrt().item())


def test_an_overflow_in_one_ranks_experts_reaches_every_loss_scaler(ranks):
    (scale, weight), (other_scale, other_weight) = ranks[2].with_a_loss_scaler()
    assert scale == other_scale == 2**15
    assert torch.equal(weight, other_weight)


def test_ddps_reductions_do_not_cross_the_exchange(ranks):
    first, second = ranks[2].with_a_head_that_one_rank_uses()
    assert first.any()
    assert torch.equal(first, second)
