"""Preparing `data.blend`."""

import json
import re
import shutil

import numpy as np
import pytest

from moe_layers.options import ConfigError
from moe_recipes.data import samples
from moe_recipes.data.prepared import MARKER, describe
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load
from moe_recipes.run.preparing import require_same_data, require_whole_data
from support.commands import command, refusal
from support.faults import flip_bit

pytestmark = pytest.mark.megatron
RUN = ("megatron_gpt_tiny", "out=run", "train.steps=100")
BLEND = "data.blend={web.txt: 3, books.txt: 1}"
TEXTS = {"web": samples.text()[:20_000], "books": "Call me Ishmaël. " * 20, "code": "x = 1\n" * 99}


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for name, text in TEXTS.items():
        (tmp_path / f"{name}.txt").write_text(text)


def text_in(folder, split):
    return np.fromfile(f"run/data/blend/{folder}/{split}.bin", np.uint16).astype("B").tobytes()


def inodes(run):
    return {file.parent.name: file.stat().st_ino for file in run.glob("data/blend/*/train.bin")}


def test_each_corpus_is_prepared_once_and_its_epochs_are_printed(tmp_path, capsys):
    command("prepare", *RUN, BLEND)
    said, recipe = capsys.readouterr().err, load(RUN[0], RUN[1:])
    assert [*describe(recipe.prepared).blend.items()] == [("web", 3), ("books", 1)]
    for name, share in (("web", 0.75), ("books", 0.25)):
        train, valid = text_in(name, "train"), text_in(name, "valid")
        assert (train + valid).decode() == TEXTS[name]  # books is less than a batch
        held_out = find_host("megatron").held_out(recipe.prepared / "blend" / name)
        assert bytes(np.concatenate([*held_out]).tolist()) == valid
        epochs = share * 100 * recipe.microbatch_tokens * recipe.train.micro_batches / len(train)
        assert f"{name} is {share:.0%} of the blend: {len(train):,} tokens, {epochs:.2f} ep" in said

    before = inodes(run := tmp_path / "run")
    shutil.rmtree(tmp_path / "cache")
    command("prepare", *RUN, "data.blend={code.txt: 1, web.txt: 9}", "train.micro_batch=8")
    assert inodes(run).keys() == {"code", "web"}
    assert inodes(run)["web"] == before["web"]
    command("prepare", *RUN, "data.blend={other: {text: web.txt, weight: 1}}", "out=second")
    assert inodes(tmp_path / "second") == {"other": before["web"]}
    assert not (run / ".data-draft").exists()

    flip_bit(run / "data/blend/code/valid.bin")
    with pytest.raises(ConfigError, match=r"code/valid\.bin is truncated or altered"):
        require_whole_data(recipe)
    (run / "data/blend/code" / MARKER).unlink()
    with pytest.raises(ConfigError, match="code is missing or damaged"):
        require_whole_data(recipe)
    (run / "data" / MARKER).unlink()
    command("prepare", *RUN, "data.blend={code.txt: 1, web.txt: 9}")
    require_whole_data(recipe)


def test_a_run_keeps_its_blend_unless_a_change_is_allowed(tmp_path, monkeypatch, capsys):
    command("prepare", *RUN, BLEND, trained := "data.train_tokenizer=400")
    (run := tmp_path / "run").joinpath("checkpoints/any").mkdir(parents=True)
    model, before = (run / "data/sentencepiece.model").read_bytes(), inodes(run)
    assert "ë".encode() in model
    assert b"assignment" in model or b"assert" in model
    assert (run / "data/blend/books/sentencepiece.model").read_bytes() == model
    for other in (
        "web.txt: 2, books.txt: 1",
        "books.txt: 1, web.txt: 3",
        "web.txt: 3, code.txt: 1",
    ):
        said = refusal("prepare", *RUN, f"data.blend={{{other}}}", trained)
        assert "MOE_LAYERS_ALLOW_CHANGES=data.blend" in said
        assert inodes(run) == before
        assert not (run / ".data-draft").exists()
    (tmp_path / "books.txt").rename("moved.txt")
    command("prepare", *RUN, "data.blend={web.txt: 0.75, moved.txt: 0.25}", trained)
    assert "has changed" not in capsys.readouterr().err
    monkeypatch.setenv("MOE_LAYERS_ALLOW_CHANGES", "data.blend")
    command("prepare", *RUN, "data.blend={web.txt: 3, code.txt: 1}", trained)
    assert "repeats or skips" in capsys.readouterr().err
    assert (run / "data/blend/code/sentencepiece.model").read_bytes() == model
    monkeypatch.setenv("MOE_LAYERS_ALLOW_CHANGES", "data.blend,data.train_tokenizer")
    assert "another tokenizer" in refusal("prepare", *RUN, "data.blend={web.txt: 1}")


def test_what_one_corpus_holds_out_no_other_trains_on():
    web = {"text": "web.txt", "valid": "books.txt", "weight": 1}
    blend = {"web": web, "rest": {"text": ["books.txt", "code.txt"], "weight": 1}}
    command("prepare", *RUN, f"data.blend={json.dumps(blend)}")
    assert (text_in("rest", "train") + text_in("rest", "valid")).decode() == TEXTS["code"]
    said = refusal("prepare", *RUN, "data.blend={'*.txt': 1, web.txt: 1}")
    assert re.search(r"both read \S+web.txt", said)
    assert "in gone, data.text=gone" in refusal("prepare", *RUN, "data.blend={web.txt: 1, gone: 1}")


def test_a_binarised_corpus_is_used_where_it_lies(tmp_path):
    command("prepare", *RUN, "data.text=web.txt", "out=own")
    own = {"binarized": "own/data/train", "valid": "own/data/valid", "weight": 1}
    blend = f"data.blend={json.dumps([own, {'text': 'code.txt', 'weight': 1}])}"
    command("prepare", *RUN, blend, "data.tokenizer=bytes")
    assert describe(tmp_path / "run/data/blend/train").binarized == str(tmp_path / "own/data/train")
    require_same_data(host := find_host("megatron"), recipe := load(RUN[0], RUN[1:]))
    flip_bit(tmp_path / "own/data/train.bin")
    with pytest.raises(ConfigError, match="has changed"):
        require_same_data(host, recipe)
