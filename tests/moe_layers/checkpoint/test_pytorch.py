"""`save_checkpoint` and `load_checkpoint`."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layers import (
    MoE,
    MoEConfig,
    convert_checkpoint,
    inspect_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from support.checkpoint_cases import Model, index_valued, pass_on, resumable_run
from support.layouts import share
from support.oracle import assert_same_bits
from support.processes import FIXTURES
from support.ranks import Ranks

CONFIG = MoEConfig(5, 6, 4, bias=True)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, "support.checkpoint_cases") as two, Ranks(4, "support.checkpoint_cases") as four:
        yield {2: two, 4: four}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return resumable_run(tmp_path_factory.mktemp("whole"), 12)


def test_a_run_moves_between_layouts(ranks, whole, tmp_path):
    losses = ranks[4].resumable_run(tmp_path, 3, (2, 2))[0]
    assert inspect_checkpoint(tmp_path).layout == {"ranks": 4, "expert": 2, "tensor": 2}
    losses |= resumable_run(tmp_path, 6, seed=1)
    losses |= ranks[4].resumable_run(tmp_path, 9, (2, 1), seed=2, ddp=True)[0]
    losses |= ranks[2].resumable_run(tmp_path, 12, (1, 2), seed=3)[0]
    assert losses == pytest.approx(whole, rel=2e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000009", "step-00000012"]


def test_on_the_same_layout_it_is_bit_equal_with_dropout(ranks, tmp_path):
    def train(name, stop, seed):
        return ranks[4].resumable_run(tmp_path / name, stop, (2, 2), 0.3, seed)[0]

    assert train("parts", 6, 0) | train("parts", 12, 5) == train("whole", 12, 0)


@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_index_valued_weights_survive(ranks, tmp_path, activation):
    config = MoEConfig(5, 6, 4, activation=activation, bias=True)
    way = [(4, 4, 1), (1, 1, 1), (2, 2, 1), (2, 1, 2), (1, 1, 1), (4, 2, 2)]
    for step, (size, *layout) in enumerate(way):
        arguments = (config, tuple(layout), tmp_path, step)
        found = [pass_on(*arguments)] if size == 1 else ranks[size].pass_on(*arguments)
        for rank, state in enumerate(found):
            del state["version_stamp"]
            assert_same_bits(state, share(index_valued(config), rank, *layout, config.gated))


def test_an_optimizer_whose_state_cannot_be_cut_is_refused_on_every_rank(ranks, tmp_path):
    assert all(
        "such as AdamW" in text for text in ranks[2].refusal_of_a_factored_optimizer(tmp_path)
    )
    assert not list(tmp_path.iterdir())


def test_the_checkpoints_of_format_1_open(whole, tmp_path):
    root = shutil.copytree(FIXTURES / "pytorch_format_1", tmp_path / "run")
    merged, from_folder = Model(None), Model(None)
    assert load_checkpoint(FIXTURES / "pytorch_format_1.safetensors", merged).step == 3
    load_checkpoint(root, from_folder)
    assert_same_bits(merged.state_dict(), from_folder.state_dict())
    expected = {step: whole[step] for step in (4, 5, 6)}
    assert resumable_run(root, 6, seed=9) == pytest.approx(expected, rel=2e-5)


def test_a_merged_file_opens_with_the_safetensors_library(tmp_path):
    layer = MoE(CONFIG, dtype=torch.bfloat16)
    save_checkpoint(tmp_path / "run", 1, layer)
    convert_checkpoint(tmp_path / "run", tmp_path / "merged.safetensors")
    assert_same_bits(load_file(tmp_path / "merged.safetensors"), layer.state_dict())


@pytest.fixture
def two_steps(tmp_path):
    for step in (1, 2):
        save_checkpoint(tmp_path, step, MoE(CONFIG))
    return tmp_path / "step-00000002"


@pytest.mark.parametrize("file", ["rank-00000.safetensors", "manifest.json"])
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.999])
def test_a_missing_or_truncated_file_is_named_with_the_newest_whole_one(two_steps, file, kept):
    path = two_steps / file
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{path} is (missing|truncated).*step-00000001"):
        load_checkpoint(two_steps.parent, MoE(CONFIG), missing_ok=True)


def test_a_flipped_bit_is_found(two_steps):
    assert "step        2" in str(inspect_checkpoint(two_steps.parent))
    content = bytearray((path := two_steps / "rank-00000.safetensors").read_bytes())
    content[-9000] ^= 1
    path.write_bytes(content)
    for read in (inspect_checkpoint, lambda root: load_checkpoint(root, MoE(CONFIG))):
        with pytest.raises(ValueError, match=f"{path} is corrupt.*step-00000001"):
            read(two_steps.parent)


def test_a_root_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert save_checkpoint("~/run", 5, MoE(CONFIG)).parent == tmp_path / "run"
    assert load_checkpoint("~/run", MoE(CONFIG), missing_ok=True).step == 5


def test_a_newer_format_is_refused(two_steps):
    manifest = json.loads((two_steps / "manifest.json").read_text())
    (two_steps / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(ValueError, match=r"saved in format 2.*upgrade moe-layers"):
        load_checkpoint(two_steps, MoE(CONFIG))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"moe": MoE(MoEConfig(5, 6, 4, 1, bias=True))}, "top_k is 1 here and 2"),
        ({"head": torch.nn.Linear(5, 3)}, r"head.weight has shape \[2, 5\]"),
        ({"tail": torch.nn.Linear(5, 2)}, "lacks the tensor tail.weight"),
        ({"head": torch.nn.Identity()}, "holds head.bias, head.weight"),
    ],
)
def test_another_model_is_refused_by_name_and_left_as_it_was(tmp_path, other, message):
    def model(**changes):
        return torch.nn.ModuleDict({"moe": MoE(CONFIG), "head": torch.nn.Linear(5, 2)} | changes)

    save_checkpoint(tmp_path, 1, model())
    changed = model(**other)
    before = {name: t.clone() for name, t in changed.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path, changed)
    assert_same_bits(changed.state_dict(), before)


def test_what_would_be_lost_or_unreadable_is_refused(two_steps):
    layer, root = MoE(CONFIG), two_steps.parent
    optimizer = torch.optim.SGD(layer.parameters())
    for action, message in (
        (lambda: save_checkpoint(root, 2, layer), "exists"),
        (lambda: save_checkpoint(root, 3, layer, extra={"it": Fraction(1, 2)}), "state_dict"),
        (lambda: save_checkpoint(root, 3, layer.router, optimizer), "not in the model"),
        (lambda: load_checkpoint(root, layer, optimizer), "holds no optimizer"),
        (lambda: load_checkpoint(root / "typo", layer), "does not exist"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    assert len(list(root.iterdir())) == 2


@pytest.mark.parametrize("source", ["megatron_format_1", "peers/deepspeed", "peers/fairseq_moe"])
def test_another_trainers_folder_is_not_taken_for_an_empty_one(source):
    with pytest.raises(ValueError, match="moe-layers convert"):
        load_checkpoint(FIXTURES / source, MoE(CONFIG), missing_ok=True)


def test_a_root_with_other_files_is_an_empty_one(tmp_path):
    (tmp_path / "train.log").touch()
    assert load_checkpoint(tmp_path, MoE(CONFIG), missing_ok=True) == (0, {})


def test_keys_that_name_a_wrapper_load_into_the_bare_model(tmp_path):
    """Format 1 allows them."""
    saved, bare = (torch.nn.Sequential(MoE(CONFIG)) for _ in range(2))
    state = {key.replace("0.", "0._orig_mod.", 1): t for key, t in saved.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    load_checkpoint(tmp_path / "model.safetensors", bare)
    assert_same_bits(bare.state_dict(), saved.state_dict())
