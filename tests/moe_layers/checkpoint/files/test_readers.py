"""Every tensor that torch or safetensors wrote is read as it was, or is refused by name."""

import argparse
import json
import os
import zipfile
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layers import convert_checkpoint
from moe_layers.checkpoint.files import safetensors, torch_save
from moe_layers.checkpoint.lazy import LazyTensor

DTYPES = [
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu,
    torch.complex64, torch.uint16, torch.bfloat16, torch.bool,
]  # fmt: skip
# With an object of a class that torch's safe loader refuses, our own reader does the work.
by_both_readers = pytest.mark.parametrize(
    "beside", [{}, {"args": argparse.Namespace(lr=1)}], ids=["torch.load", "our reader"]
)


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().view(torch.uint8).tolist()


def values_of(dtype):
    return torch.arange(1.0, 25).view(4, 6).to(dtype)


@by_both_readers
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_dtype_is_lost(tmp_path, beside, dtype):
    head = {"w": torch.ones(2), "rare": values_of(dtype)[1:, ::2]}
    torch.save({"body": {"w": torch.ones(3)}, "head": head} | beside, tmp_path / "model.pt")
    convert_checkpoint(tmp_path / "model.pt", tmp_path / "model.safetensors")
    convert_checkpoint(tmp_path / "model.safetensors", tmp_path / "again.safetensors")
    found = load_file(tmp_path / "again.safetensors")
    assert found.keys() == {"body.w", "head.w", "head.rare"}
    assert bits(found["head.rare"]) == bits(head["rare"])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex128], ids=str)
def test_torch_reads_every_dtype_that_we_stream(tmp_path, dtype):
    torch_save.write(tmp_path / "model.pt", {"w": LazyTensor.of(values_of(dtype).T)})
    assert bits(torch.load(tmp_path / "model.pt")["w"]) == bits(values_of(dtype).T)


@by_both_readers
def test_a_conjugated_view_keeps_its_values(tmp_path, beside):
    view, other = (torch.tensor([1 + 2j, 3 - 4j]).conj() for _ in range(2))
    torch.save({"model": {"z": view, "imag": other.imag}} | beside, tmp_path / "model.pt")
    convert_checkpoint(tmp_path / "model.pt", tmp_path / "model.safetensors")
    found = {key: t.tolist() for key, t in load_file(tmp_path / "model.safetensors").items()}
    assert found == {"z": [1 - 2j, 3 + 4j], "imag": [-2, 4]}


@by_both_readers
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), r"head.rare is not a plain dense tensor.*sparse"),
        (lambda: torch.eye(2, device="meta"), r"head.rare is not a plain dense tensor.*meta"),
        (lambda: torch.eye(2, dtype=torch.complex128), "head.rare is torch.complex128"),
    ],
    ids=["sparse", "meta", "complex128"],
)
def test_what_cannot_be_carried_over_is_named(tmp_path, beside, make, message):
    state = {"body": {"w": torch.ones(3)}, "head": {"rare": make()}}
    torch.save(state | beside, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(tmp_path / "model.pt", tmp_path / "model.safetensors")


def test_a_plain_file_is_read_by_torch(tmp_path):
    torch.save({"w": values_of(torch.int32), "step": 3}, tmp_path / "model.pt")
    with mock.patch.object(torch_save._Reader, "load", side_effect=AssertionError):
        content = torch_save.read(tmp_path / "model.pt")
    assert (content["step"], content["w"].at(3).read([slice(4, 6)]).tolist()) == (3, [23, 24])


def test_a_class_that_the_process_allows_is_still_not_built(tmp_path):
    torch.save({"args": argparse.Namespace(lr=1)}, tmp_path / "model.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch_save.read(tmp_path / "model.pt")["args"].state == {"lr": 1}


def test_a_file_that_was_compressed_afterwards_is_refused(tmp_path):
    torch.save({"w": torch.ones(99)}, tmp_path / "model.pt")
    with (
        zipfile.ZipFile(tmp_path / "model.pt") as source,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    with pytest.raises(ValueError, match="compressed afterwards"):
        torch_save.read(tmp_path / "small.pt")


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    path, large = tmp_path / "model.safetensors", torch.ones(1 << 20)
    save_file({"a": large, "b": large + 1}, path)
    tensors, _ = safetensors.read(path)
    assert torch.equal(tensors["a"].read(), large)
    save_file({"a": large[1:], "b": large + 2}, path)
    with pytest.raises(ValueError, match="changed while it was being read"):
        tensors["b"].read()


def test_a_file_that_is_larger_than_the_memory_opens(tmp_path):
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    entries = {
        "small": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "huge": {"dtype": "U8", "shape": [size], "data_offsets": [2, 2 + size]},
    }
    header = json.dumps(entries).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + bytes([7, 8]))
        file.truncate(file.tell() + size)  # a hole, which takes no space
    try:
        tensors, _ = safetensors.read(path)
        assert (tensors["huge"].nbytes, tensors["small"].read().tolist()) == (size, [7, 8])
    finally:
        path.unlink()
