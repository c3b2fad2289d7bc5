"""A flipped bit is refused on resume, and a full disk is called by its name."""

import re
import shutil

import pytest

from moe_layers.checkpoint.files import distcp
from support.megatron_flags import SPEC


@pytest.fixture(scope="module")
def saved(two_ranks, tiny, tmp_path_factory):
    """The flags of a run with three checkpoints, and their folder."""
    flags, folder = f"{tiny} {SPEC} --expert-model-parallel-size 2", tmp_path_factory.mktemp("run")
    for _ in range(3):
        two_ranks.train(f"{flags} --save {folder}", 1, save=True)
    return flags, folder


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    return path


def flip_in_tensor(folder, key="decoder.layers.mlp.experts.experts.linear_fc1.weight"):
    values = distcp.read(folder).tensors[key].read().flatten()[-4:].numpy().tobytes()
    (path,) = (path for path in folder.glob("*.distcp") if values in path.read_bytes())
    return flip(path, path.read_bytes().index(values))


def flip_in_moment(folder):
    return flip_in_tensor(folder, "optimizer.state.exp_avg.decoder.layers.mlp.router.weight")


def flip_in_index(folder):
    """The index still unpickles, and names another folder as the one that was written."""
    return flip(index := folder / ".metadata", index.read_bytes().index(b"iter_") + 4)


@pytest.mark.parametrize("damage", [flip_in_tensor, flip_in_moment, flip_in_index])
def test_a_flipped_bit_is_refused_with_the_newest_whole_checkpoint(
    two_ranks, saved, tmp_path, damage
):
    flags, folder = saved[0], shutil.copytree(saved[1], tmp_path / "run")
    file = damage(folder / "iter_0000003")
    flip_in_tensor(folder / "iter_0000002")
    for message in two_ranks.refusal(f"{flags} --save {folder}"):
        assert re.search(f"{file} .*corrupt.*iter_0000001: to resume from it, write 1", message)


def test_a_full_disk_is_named_each_time_and_nothing_is_lost(two_ranks, saved, tmp_path):
    folder = shutil.copytree(saved[1], tmp_path / "run")
    flags, before = f"{saved[0]} --save {folder}", sorted(folder.iterdir())
    for _ in range(2):
        for message in two_ranks.save_without_room(flags, 40_000):
            assert message.startswith(f"the disk is full: {folder / 'iter_0000004'} cannot be")
        assert sorted(folder.iterdir()) == before
    assert two_ranks.train(flags, 1, save=True)[0][0]["step"] == 4


@pytest.mark.parametrize("room", [0, 10])
def test_a_disk_that_is_full_from_the_start_is_named(one_rank, tiny, tmp_path, room):
    flags = f"{tiny} {SPEC} --train-iters 1 --save {tmp_path}/run"
    if room:
        flags += f" --metrics-file {tmp_path}/metrics"
    assert one_rank.save_without_room(flags, room, whole_script=True)[0].startswith("the disk is")
