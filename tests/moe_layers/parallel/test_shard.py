"""A parameter carries its shard, whatever wraps, renames or remakes it."""

import io
import pickle

import pytest
import torch
from safetensors.torch import load_file

from moe_layers import convert_checkpoint
from moe_layers.parallel.shard import shard_of
from support import shard_cases
from support.oracle import assert_same_bits
from support.ranks import Ranks

REMADE = ["to", "to, swapping", "to, overwriting", "to_empty", "assign", "deepcopy", "flat buffer"]
RENAMED = [["parametrized", change] for change in ("to_empty", "deepcopy", "to, swapping")]
WRAPPED = ["checkpoint_wrapper", "compiled", "compiled experts"]


@pytest.fixture(scope="module")
def four():
    with Ranks(4, "support.shard_cases") as ranks:
        yield ranks


def merged(root):
    convert_checkpoint(root, root.with_suffix(".safetensors"))
    return load_file(root.with_suffix(".safetensors"))


@pytest.mark.parametrize("changes", [[change] for change in REMADE] + RENAMED, ids=" then ".join)
def test_the_ranks_pieces_tile_the_weights_of_one_process(four, changes):
    whole = dict(shard_cases.build((1, 1), changes).named_parameters())
    found = four.located((2, 2), changes)
    assert len(found[0]) == 4
    for name in found[0]:
        rebuilt, writes = torch.zeros_like(whole[name]), torch.zeros_like(whole[name])
        for there, piece in (piece for rank in found for piece in rank[name]):
            rebuilt[there] = piece
            writes[there] += 1
        assert torch.equal(rebuilt, whole[name])
        assert (writes == 1).all()


@pytest.mark.parametrize("ddp", [False, True], ids=["alone", "DDP"])
@pytest.mark.parametrize(
    ("changes", "layout"),
    [([change], (2, 2)) for change in ("assign", "deepcopy", "replaced", "parametrized", *WRAPPED)]
    + [(["lora"], (2, 1)), (["lora", "deepcopy", "checkpoint_wrapper"], (2, 1))],
    ids=str,
)
def test_syncing_clipping_saving_and_resuming_equal_one_process(
    four, tmp_path, changes, layout, ddp
):
    data, bare = 4 // layout[1], [change for change in changes if change not in WRAPPED]
    expected = [shard_cases.train(tmp_path / "one", (1, 1), bare, data) for _ in range(3)]
    found = [
        four.train(tmp_path / "four", layout, changes, ddp=ddp)[3],
        shard_cases.train(tmp_path / "four", (1, 1), bare, data, seed=1),
        four.train(tmp_path / "four", layout, changes, ddp=ddp, seed=2)[3],
    ]
    assert min(expected[0]) > 0.25, "the steps are clipped"
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=0)
    torch.testing.assert_close(merged(tmp_path / "four"), merged(tmp_path / "one"))


def test_a_pickled_parameter_keeps_its_place_and_opens_with_torchs_safe_loader(four):
    shard = shard_of(torch.load(io.BytesIO(four.pickled_parameter((2, 2))[3]), weights_only=True))
    assert (shard.whole_shape, shard.shape, shard.experts) == ((4, 12, 5), (2, 6, 5), range(2, 4))


def test_a_pickled_model_keeps_its_shards():
    model = shard_cases.build((1, 1), [])
    twin = pickle.loads(pickle.dumps(model))
    assert_same_bits(twin.state_dict(), model.state_dict())
    shard = shard_of(twin[1].moe.experts.w_out)
    assert (shard.whole_shape, shard.tensor_dim) == ((4, 5, 6), 2)
    assert shard.groups is twin[1].moe.groups


@pytest.mark.parametrize(
    ("changes", "hook", "message"),
    [
        (["lora"], False, "w_in.0.a was added to split experts"),
        ([], True, "w_in is split over ranks, and state_dict"),
    ],
)
def test_what_could_not_be_saved_whole_is_refused(four, tmp_path, changes, hook, message):
    assert all(message in text for text in four.refusal(tmp_path, (2, 2), changes, hook))
    assert not list(tmp_path.iterdir())
