"""Prepared data: Megatron's documents, damage, and the runs of version 0.1."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from moe_recipes.data.prepared import MARKER
from support.commands import SMALL, command, refusal
from support.faults import flip_bit
from support.processes import FIXTURES

HOSTS = ["fairseq_lm_tiny", pytest.param("megatron_gpt_tiny", marks=pytest.mark.megatron)]
TEXTS = [f"Document {number} says {'la ' * (number % 9)}and ends." for number in range(168)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != MARKER}


def documents_in(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix)
    assert len(dataset.document_indices) == len(dataset) + 1
    return [dataset[at].astype(np.uint8).tobytes().decode() for at in range(len(dataset))]


@pytest.mark.megatron
@pytest.mark.parametrize("stretch", [0, 1, 300], ids=["less than a batch", "short", "streamed"])
def test_documents_stay_documents_in_megatron(tmp_path, stretch):
    texts = [text * stretch or "ab" for text in TEXTS]
    ended = [f"{text}\0" for text in texts[:-1]] + texts[-1:]
    write_lines(tmp_path / "a.jsonl", texts)
    command("prepare", "megatron_gpt_tiny", "data.text=a.jsonl", "out=one")
    train, valid = documents_in("one/data/train"), documents_in("one/data/valid")
    assert train + valid == ended
    assert 7 <= len(valid) <= 10
    write_lines(tmp_path / "b.jsonl", ["a", "b"])
    command("prepare", "megatron_gpt_tiny", "data.text=a.jsonl", "data.valid=b.jsonl", "out=two")
    assert (documents_in("two/data/train"), documents_in("two/data/valid")) == (ended, ["a\0", "b"])


@pytest.mark.megatron
def test_megatron_splits_the_documents_as_its_stock_script_does(tmp_path):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    write_lines(tmp_path / "a.jsonl", TEXTS)
    command("prepare", "megatron_gpt_tiny", "data.text=a.jsonl", "out=run")
    config = GPTDatasetConfig(
        random_seed=1, sequence_length=16, blend=(["run/data/train"], None), split="90,8,2",
        tokenizer=SimpleNamespace(vocab_size=256, eod=0, unique_identifiers={}),
        reset_position_ids=False, reset_attention_mask=False, eod_mask_loss=False,
    )  # fmt: skip
    splits = BlendedMegatronDatasetBuilder(GPTDataset, [9, 9, 9], lambda: True, config).build()
    assert [len(split.indices) for split in splits] == [144, 13, 3]
    assert min(map(len, splits)) >= 9


@pytest.mark.parametrize("recipe", HOSTS)
def test_damaged_data_is_rebuilt_and_never_reused(tmp_path, recipe):
    write_lines(tmp_path / "a.jsonl", TEXTS)

    def prepare(out):
        command("prepare", recipe, "data.text=a.jsonl", f"out={out}")
        return tmp_path / out / "data"

    def truncate(path):
        path.write_bytes(path.read_bytes()[:-2])

    whole = files_in(folder := prepare("first"))
    for name in (*whole, MARKER):
        for damage in (flip_bit, truncate, type(folder).unlink):
            damage(folder / name)
            assert files_in(prepare("first")) == whole, (name, damage)
    flip_bit(folder / "train.bin")
    assert files_in(prepare("second")) == whole

    (folder / MARKER).unlink()
    (folder / "mine.txt").write_text("mine")
    assert "not ours" in refusal("prepare", recipe, "data.text=a.jsonl", "out=first")
    assert (folder / "mine.txt").exists()


def test_eval_refuses_damaged_held_out_data(tmp_path):
    command("prepare", "fairseq_lm_tiny", "out=run")
    (tmp_path / "run/checkpoints/any").mkdir(parents=True)
    flip_bit(tmp_path / "run/data/valid.bin")
    assert "valid.bin is truncated or altered" in refusal("eval", "run")


@pytest.mark.parametrize("recipe", HOSTS)
def test_a_run_of_version_0_1_keeps_its_data_byte_for_byte(tmp_path, recipe):
    """A new run would read each of these files otherwise, or write other documents."""
    (corpus := tmp_path / "corpus").mkdir()
    write_lines(corpus / "a.jsonl", TEXTS[:120])
    write_lines(corpus / "b.jsonl.00", TEXTS[120:])
    (corpus / "README.md").write_text("# A data set\n")
    (corpus / "c.csv").write_text("id,text\n1,hello\n")
    (corpus / "d.parquet").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"
    )
    shutil.copytree(stored := FIXTURES / "runs_0_1" / recipe, run := tmp_path / "run")
    (run / "checkpoints/any").mkdir(parents=True)
    for lose in (lambda: None, (run / "run.json").unlink, lambda: shutil.rmtree(run / "data")):
        lose()
        command("prepare", recipe, *SMALL, "data.text=corpus", "out=run")
        assert files_in(run / "data") == files_in(stored / "data")
    assert "Git LFS" in refusal("prepare", recipe, *SMALL, "data.text=corpus", "out=new")


def test_a_short_text_is_not_repeated_for_a_huge_batch(tmp_path):
    said = refusal("prepare", "fairseq_lm_tiny", "train.micro_batch=65536", "out=run")
    assert "one step takes 16,777,216" in said
    assert not list(tmp_path.iterdir())
