"""Slow saves, full disks and damaged files."""

import os
import zipfile

import pytest

from support.fairseq_runs import LM, train

EVERY_STEP = f"{LM} --moe-freq 2 --save-interval-updates 1 --disable-validation"
SPLIT = f"{EVERY_STEP} --moe-expert-parallel-size 2"


def test_a_damaged_checkpoint_is_named_with_the_newest_whole_one(data, tmp_path):
    train(data, f"{EVERY_STEP} --max-update 2", tmp_path)
    names = ("checkpoint_1_2.pt", "checkpoint_last.pt")
    for path in (tmp_path / name for name in names):
        with zipfile.ZipFile(path) as archive:
            tensor = max(
                map(archive.read, (n for n in archive.namelist() if "/data/" in n)), key=len
            )
        content = bytearray(path.read_bytes())
        content[content.index(tensor) + 100] ^= 1
        path.write_bytes(content)
    with pytest.raises(ValueError, match=r"checkpoint_last.pt is .*CRC.*checkpoint_1_1.pt"):
        train(data, f"{EVERY_STEP} --max-update 3", tmp_path)
    for name in names:
        os.truncate(tmp_path / name, 50_000)
    with pytest.raises(ValueError, match=r"checkpoint_last.pt is truncated.*checkpoint_1_1.pt"):
        train(data, f"{EVERY_STEP} --max-update 3", tmp_path)


def test_a_save_that_outlasts_the_groups_timeout_is_waited_for(two_ranks, data, tmp_path):
    two_ranks.save_slowly(data, f"{SPLIT} --max-update 1", tmp_path, timeout=2)
    assert (tmp_path / "checkpoint_last.pt").exists()


def test_a_full_disk_is_named_on_every_rank_and_nothing_is_lost(two_ranks, data, tmp_path):
    two_ranks.train(data, f"{SPLIT} --max-update 1", tmp_path)
    last = (tmp_path / "checkpoint_last.pt").read_bytes()
    for moment in ("gather", "write", "copy"):
        for message in two_ranks.fill_the_disk(data, f"{SPLIT} --max-update 2", tmp_path, moment):
            assert f"cannot save in {tmp_path}: the disk is full" in message
            assert message.count("cannot save") == 1
        assert (tmp_path / "checkpoint_last.pt").read_bytes() == last
        left = {path.name for path in tmp_path.iterdir() if path.suffix != ".jsonl"}
        assert left - {"checkpoint_1_2.pt"} == {
            "checkpoint_1_1.pt",
            "checkpoint_last.pt",
            "gradients",
        }
