"""A flipped bit is found in a host's checkpoint, also in those of version 0.1."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch

from moe_layers.checkpoint.files import checksums, distcp, torch_save
from moe_layers.checkpoint.files.damage import DamagedError
from support.faults import flip_bit

FIXTURES = Path(__file__).parents[3] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURES / "megatron_format_1/iter_0000003", tmp_path / "iter"))


def test_a_flipped_bit_in_a_file_is_found(tmp_path):
    torch.save({"weight": torch.randn(10_000)}, path := tmp_path / "model.pt")
    checksums.verify(path)
    flip_bit(path)
    with pytest.raises(DamagedError, match=r"model\.pt"):
        checksums.verify(path)


def test_a_flipped_bit_in_the_zip_directory_is_found_or_harmless(tmp_path):
    torch.save(weight := torch.randn(40), path := tmp_path / "model.pt")
    whole = path.read_bytes()
    for at in range(whole.index(b"PK\1\2"), len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        with contextlib.suppress(DamagedError):
            checksums.verify(path)
            assert torch.equal(torch.load(path), weight), at


def test_exactly_one_rank_finds_a_flipped_bit_in_a_tensor(folder):
    checksums.verify(folder)
    largest = max(distcp.read(folder).archives, key=lambda archive: archive.length)
    flip_bit(largest.path, largest.start + largest.length // 2)
    torch_save.read(largest).read()  # reading alone does not notice
    errors = []
    for rank in range(3):
        try:
            checksums.verify(folder, rank, 3)
        except DamagedError as error:
            errors.append(str(error))
    assert len(errors) == 1
    assert largest.path.name in errors[0]


@pytest.mark.parametrize("name", [".metadata", "metadata.json", "common.pt", checksums.RECORD])
def test_a_flipped_bit_beside_the_tensors_is_found(folder, name):
    checksums.record(folder)
    checksums.verify(folder)
    flip_bit(folder / name, 200 if name == "common.pt" else None)
    with pytest.raises(DamagedError, match=name):
        checksums.verify(folder)
