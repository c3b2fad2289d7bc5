"""A format from outside the packages: the one that docs/extending.md shows."""

import importlib
import re
import shlex
import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from moe_layers import MoE, MoEConfig, convert_checkpoint, inspect_checkpoint, save_checkpoint
from moe_layers.convert import Format, register_format, registry
from support.commands import command, refusal
from support.oracle import assert_same_bits
from support.processes import FIXTURES, PATHS, ROOT, run

PAGE = (ROOT / "docs/extending.md").read_text()
SECTION = PAGE.partition("\n## A checkpoint format\n")[2].split("\n## ")[0]
BLOCKS = dict(re.findall("```(\\w*)\n(.*?)```", SECTION, re.S))
CONFIG = MoEConfig(5, 6, 4, bias=True)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, with the documented module in it."""
    (folder := tmp_path / "site").mkdir()
    (folder / "npy_format.py").write_text(BLOCKS["python"])
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.chdir(tmp_path)
    yield folder
    sys.modules.pop("npy_format", None)


def install(site, formats):
    """Leave what pip would leave."""
    (info := site / "outside-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in formats.items()]
    (info / "entry_points.txt").write_text("\n".join(["[moe_layers.formats]", *lines]))


def test_the_library_converts_to_and_from_a_registered_format(site, tmp_path):
    save_checkpoint("run", 7, layer := MoE(CONFIG))
    with pytest.raises(ValueError, match="to='npy' is not allowed"):
        convert_checkpoint("run", "arrays", "npy")
    register_format(importlib.import_module("npy_format").NpyFormat)
    for overwrite in (False, True):
        assert convert_checkpoint("run", "arrays", "npy", overwrite=overwrite) == []
    arrays = [np.load(file) for file in (tmp_path / "arrays/arrays").iterdir()]
    assert any(np.array_equal(array, layer.experts.w_in.detach()) for array in arrays)
    found = inspect_checkpoint("arrays")
    assert (found.format, found.step, found.layers[""].num_experts) == ("NumPy folder", 7, 4)
    convert_checkpoint("arrays", "back.safetensors")
    assert_same_bits(load_file("back.safetensors"), layer.state_dict())


def test_a_refusal_of_its_writer_leaves_nothing(site, tmp_path):
    register_format(importlib.import_module("npy_format").NpyFormat)
    save_checkpoint("run", 1, MoE(CONFIG, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="which NumPy lacks"):
        convert_checkpoint("run", "arrays", "npy")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "site"]


def test_the_documented_commands_find_it_by_its_entry_point(site, tmp_path):
    install(site, tomllib.loads(BLOCKS["toml"])["project"]["entry-points"]["moe_layers.formats"])
    source = shutil.copytree(FIXTURES / "megatron_sparse_format_1", tmp_path / "runs/mine")
    env = {"PYTHONPATH": ":".join(map(str, [site, *PATHS]))}
    _, inspected, _ = (
        run(*shlex.split(line), env=env, cwd=tmp_path).stdout for line in BLOCKS[""].splitlines()
    )
    assert "NumPy folder" in inspected
    assert "decoder.layers.0.mlp and 1 more" in inspected
    convert_checkpoint(source, "before.safetensors")
    convert_checkpoint("back", "after.safetensors")
    after = load_file("after.safetensors")
    assert_same_bits(after, load_file("before.safetensors"))
    assert len(after) > 20


def test_a_broken_entry_point_is_named_and_spares_the_other_formats(site):
    install(site, {"lost": "npy_format:Missing"})
    with pytest.warns(UserWarning, match="lost = npy_format:Missing could not be loaded"):
        assert "step" in command("inspect", FIXTURES / "pytorch_format_1")


def test_what_is_no_format_is_refused(site):
    class WithoutRead(Format):
        name = "half"

        def locate(self, path):
            return None

    class WithoutName(Format):
        locate = read = WithoutRead.locate

    class Impostor(WithoutName):
        name = "megatron"

    for wrong in (WithoutRead, WithoutName, Impostor(), dict):
        with pytest.raises(ValueError, match="is not a format"):
            register_format(wrong)
    with pytest.raises(ValueError, match="'megatron' is built in"):
        register_format(Impostor)


def test_the_command_refuses_a_format_that_can_only_be_read(tmp_path):
    said = refusal("convert", FIXTURES / "pytorch_format_1", tmp_path / "new", "--to", "tutel")
    assert "use one of safetensors, megatron, transformers, fairseq" in said
