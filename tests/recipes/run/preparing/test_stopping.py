"""Preparing on several cores, and going on after a stop."""

import itertools
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

from moe_recipes import text_files
from moe_recipes.cli import main
from moe_recipes.data import samples
from moe_recipes.data.tokenizers import HuggingFace, SentencePiece
from moe_recipes.data.tokenizing import journal, parallel
from support.commands import command, refusal
from support.faults import flip_bit
from support.site.fork_server import ANY_PROGRAM

TEXT = samples.text()[:60_000]
DOCUMENTS = [TEXT[start : start + 400] for start in range(0, len(TEXT), 400)]
RUN = ("prepare", "fairseq_lm_tiny", "data.text=corpus", "data.tokenizer=tokenizer.json")


@pytest.fixture(scope="module")
def gpt():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator([TEXT], 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return model


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch, gpt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOE_LAYERS_CACHE", os.devnull)  # no run reuses another's data
    monkeypatch.setattr(parallel, "_JOB", 5000)
    gpt.save("tokenizer.json")
    (folder := tmp_path / "corpus").mkdir()
    write_lines(folder / "a.jsonl", DOCUMENTS[:50])
    write_lines(folder / "b.jsonl", DOCUMENTS[50:])
    (folder / "c.txt").write_text(TEXT)
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach a tokenizer."""
    texts = []
    for kind in (HuggingFace, SentencePiece):

        def encode_all(self, given, own=kind.encode_all):
            texts.extend(given)
            return own(self, given)

        monkeypatch.setattr(kind, "encode_all", encode_all)
    return texts


def stop_after(records, *words, by=signal.SIGINT):
    add, count = journal.Journal.add, itertools.count(1)

    def adding(self, encoded):
        add(self, encoded)
        if next(count) == records:
            (signal.default_int_handler if by == signal.SIGINT else signal.getsignal(by))(by, None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal.Journal, "add", adding)
        assert main([*words]) == 130


def files_in(run):
    assert not (run / ".data-draft").exists()
    files = filter(lambda file: file.is_file(), (run / "data").rglob("*"))
    return {file.relative_to(run): file.read_bytes() for file in files}


def tokens_in(run):
    splits = (np.fromfile(run / f"data/{split}.bin", np.uint16) for split in ("train", "valid"))
    return (np.concatenate([*splits]) - 4).tolist()


def expected(gpt, texts):
    return [token for text in texts for token in (0, *gpt.encode(text).ids)][1:]


def test_any_number_of_cores_gives_the_librarys_own_tokens(tmp_path, monkeypatch, gpt):
    for cores in (1, 5):
        monkeypatch.setattr(parallel, "cores", lambda cores=cores: cores)
        command(*RUN, f"out={cores}")
    assert tokens_in(tmp_path / "5") == expected(gpt, [*DOCUMENTS, TEXT])
    assert files_in(tmp_path / "1") == files_in(tmp_path / "5")


def test_finished_work_is_not_done_again(tmp_path, monkeypatch, encoded):
    command(*RUN, "out=whole")
    everything, read, lines = sorted(encoded), [], text_files.text_lines
    stop_after(6, *RUN, "out=run")  # in b.jsonl
    stop_after(9, *RUN, "out=run")  # in c.txt
    encoded.clear()

    def text_lines(path, progress):
        for line in lines(path, progress):
            read.append(path.name)
            yield line

    monkeypatch.setattr(text_files, "text_lines", text_lines)
    monkeypatch.setattr("moe_recipes.data.corpus._BEGINNING_CHARACTERS", 1)
    command(*RUN, "out=run")
    assert files_in(tmp_path / "run") == files_in(tmp_path / "whole")
    assert 0 < sum(map(len, encoded)) < len(TEXT) - 10_000 < sum(map(len, everything))
    assert len(read) <= 3  # the first lines, which each start checks


@pytest.mark.parametrize("change", ["text", "tokenizer", "bit", "cut"])
def test_work_that_no_longer_holds_is_not_used(tmp_path, corpus, gpt, change):
    stop_after(8, *RUN, "out=run")
    (left,) = (tmp_path / "run/.data-draft").rglob("data.text")
    texts = [*DOCUMENTS, TEXT]
    if change == "text":
        texts[60] = texts[60].upper()
        write_lines(corpus / "b.jsonl", texts[50:-1])
    elif change == "tokenizer":
        gpt = tokenizers.Tokenizer.from_file("tokenizer.json")
        gpt.normalizer = tokenizers.normalizers.Lowercase()
        gpt.save("tokenizer.json")
    elif change == "bit":
        flip_bit(left)
    else:
        left.write_bytes(left.read_bytes()[:-7])
    command(*RUN, "out=run")
    assert tokens_in(tmp_path / "run") == expected(gpt, texts)


def test_the_files_before_a_mended_line_are_kept(tmp_path, monkeypatch, corpus, gpt, encoded):
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    monkeypatch.setattr("moe_recipes.data.corpus._BEGINNING_CHARACTERS", 1)
    (corpus / "d.jsonl").write_text('{"text": "a"}\n{"text": "b')
    assert "line 2 is not JSON" in refusal(*RUN, "out=run")
    write_lines(corpus / "d.jsonl", ["a", "b"])
    encoded.clear()
    command(*RUN, "out=run")
    assert not {*encoded} & {*DOCUMENTS[:100]}
    assert tokens_in(tmp_path / "run") == expected(gpt, [*DOCUMENTS, TEXT, "a", "b"])


BLEND = ("megatron_gpt_tiny", "data.blend={corpus/a.jsonl: 1, corpus/b.jsonl: 1}")
PAIRS = ("fairseq_translation_tiny", "data.source=corpus/c.txt", "data.target=upper.txt")


@pytest.mark.parametrize("words", [pytest.param(BLEND, marks=pytest.mark.megatron), PAIRS])
def test_blends_pairs_and_trained_tokenizers_go_on_too(tmp_path, capsys, encoded, words):
    (tmp_path / "upper.txt").write_text(TEXT.upper())
    words = ("prepare", *words, "data.train_tokenizer=400")
    command(*words, "out=whole")
    everything = len(encoded)
    stop_after(8, *words, "out=run")
    encoded.clear()
    capsys.readouterr()
    command(*words, "out=run")
    assert "training a SentencePiece" not in capsys.readouterr().err
    assert 0 < len(encoded) <= everything - 80
    assert files_in(tmp_path / "run") == files_in(tmp_path / "whole")


KILLED = """
import os, signal, sys
from moe_recipes.cli import main
from moe_recipes.data.tokenizing import journal, parallel
add, parallel._JOB = journal.Journal.add, 5000
def adding(self, encoded):
    add(self, encoded)
    if encoded.place.file == 2:
        os.kill(os.getpid(), signal.SIGKILL)
journal.Journal.add = adding
main(sys.argv[1:])
"""


@pytest.mark.warm
def test_sigterm_and_sigkill_lose_nothing(tmp_path, gpt, encoded):
    with pytest.raises(SystemExit, match="143"):
        stop_after(2, *RUN, "out=run", by=signal.SIGTERM)
    assert [*(tmp_path / "run/.data-draft").rglob("data.text")]
    words, env = [sys.executable, "-c", KILLED, *RUN, "out=run"], os.environ | {ANY_PROGRAM: "1"}
    assert subprocess.run(words, env=env, timeout=120, check=False).returncode == -signal.SIGKILL
    encoded.clear()
    command(*RUN, "out=run")
    assert not {*encoded} & {*DOCUMENTS}
    assert tokens_in(tmp_path / "run") == expected(gpt, [*DOCUMENTS, TEXT])
