"""Corpora as people save them, tokenizers, and preparing."""

import bz2
import gzip
import hashlib
import json
import lzma
import shutil
import tracemalloc

import numpy as np
import pytest
import sentencepiece
import tokenizers
from xopen import xopen

from moe_recipes.data import samples
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.tokenizers import open_tokenizer
from moe_recipes.hosts import find_host
from moe_recipes.recipe.loading import load
from support.commands import command, refusal
from support.processes import FIXTURES

TEXT = "Größe, 大小\u2028and more\n\n" * 9000  # several blocks long
HOSTS = ["fairseq_lm_tiny", pytest.param("megatron_gpt_tiny", marks=pytest.mark.megatron)]


def splits(*settings, recipe="fairseq_lm_tiny"):
    corpus = Corpus(load(recipe, settings))
    return list(corpus.train()), list(corpus.valid())


def content(*settings):
    train, valid = splits(*settings)
    return np.concatenate(train + valid).tobytes().decode()


def pairs(*settings):
    train, valid = splits(*settings, recipe="fairseq_translation_tiny")
    return [tuple(bytes(side).decode() for side in pair) for pair in train + valid]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_change_nothing(tmp_path, encoding, newline):
    (path := tmp_path / "mon récit [1].txt").write_text(TEXT, encoding, newline=newline)
    assert content(f"data.text={path}") == TEXT


@pytest.mark.parametrize("compressor", [gzip, bz2, lzma])
def test_compressed_json_lines_are_documents(tmp_path, compressor):
    lines = [json.dumps({"body": TEXT}), "", '{"body": " "}', '\ufeff{"body": "a\\r\\nb"}']
    (path := tmp_path / "a.jsonl.gz").write_bytes(compressor.compress("\r\n".join(lines).encode()))
    assert content(f"data.text={path}", "data.text_key=body") == f"{TEXT}\0a\nb"


def test_text_may_begin_like_bzip2(tmp_path):
    (path := tmp_path / "a.txt").write_text(f"BZh9 {TEXT}")
    assert content(f"data.text={path}") == f"BZh9 {TEXT}"


def test_json_lines_in_zstandard_are_documents_too(tmp_path):
    with xopen(path := tmp_path / "a.jsonl.zst", "wt", threads=0) as file:
        file.write(json.dumps({"text": TEXT}) + '\n{"text": "The end."}')
    assert path.stat().st_size < len(TEXT) / 10
    assert content(f"data.text={path}") == f"{TEXT}\0The end."


def test_folders_globs_and_lists_are_read_in_order(tmp_path):
    names = ("b.txt", "a/z.txt", ".DS_Store", "c.md", "run/host.log")
    for name in (*names, "empty.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name * 999 * (name in names))
    for text, wanted in (
        (tmp_path, ["a/z.txt", "b.txt", "c.md"]),
        (f"{tmp_path}/**/*.txt", ["a/z.txt", "b.txt"]),
        (f"[{tmp_path}/c.md, {tmp_path}/a]", ["c.md", "a/z.txt"]),
    ):
        found = content(f"data.text={text}", f"out={tmp_path}/run")
        assert found == "\0".join(name * 999 for name in wanted)


@pytest.mark.parametrize("size", [5000, 30 << 20])
def test_the_end_is_held_out(tmp_path, size):
    (path := tmp_path / "text").write_bytes(text := b"0123456789" * (size // 10))
    train, valid = (np.concatenate(runs).tobytes() for runs in splits(f"data.text={path}"))
    assert (train + valid, len(valid)) == (text, min(size // 20 + 1, 1 << 20))
    (other := tmp_path / "other").write_text("Held out.")
    train, valid = map(np.concatenate, splits(f"data.text={path}", f"data.valid={other}"))
    assert (len(train), valid.tobytes()) == (size, b"Held out.")


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a", b"", "it is empty"),
        ("a", b" \n", "it is empty"),
        ("a", b"good\r\n" * 99_999 + "Größe".encode("latin-1"), "line 100000 is not UTF-8"),
        ("a", "text".encode("utf-16-le"), "line 1 holds a zero byte"),
        ("a", "a\nb\n".encode("utf-16") + b"\x00\xd8", "line 3 is not UTF-16"),
        ("a", b"good\n\xc3", "line 2 is not UTF-8"),
        ("a.bin", np.arange(65, 9000, dtype=np.uint16).tobytes(), "line 1 holds a zero byte"),
        ("a.xz", lzma.compress(TEXT.encode())[:-30], "cut short"),
        ("a.gz", gzip.compress(TEXT.encode())[:-30], "cut short"),
        ("a.parquet", b"PAR1\x15\x04", "cut short or not Parquet"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}', "line 3 is not JSON"),
        ("a.jsonl", b'{"Text": "a"}', "line 1 has no 'text': set data.text_key; did you mean Text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "line 2: 'text' is not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 holds half a character"),
        ("a.json", b'["a"]', "line 1 is no object"),
    ],
    ids=range(15),
)
def test_a_bad_corpus_is_refused_with_its_line_and_leaves_nothing(tmp_path, name, saved, message):
    (path := tmp_path / name).write_bytes(saved)
    said = refusal("train", "fairseq_lm_tiny", f"data.text={path}", f"out={tmp_path}/runs/one")
    assert f"data.text={path}: " in said
    assert message in said
    assert list(tmp_path.iterdir()) == [path]


def test_held_out_files_are_not_trained_on_and_links_are_followed_once(tmp_path):
    for name in ("train.en", "train.de", "valid.en", "valid.de"):
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "loop").symlink_to(".")
    train, _ = splits(f"data.text={tmp_path}", f"data.valid={tmp_path}/loop/valid.*")
    assert {*np.concatenate(train).tobytes().decode().replace("\0", "").split()} == {
        *("train.en", "train.de")
    }
    assert len(Corpus(load("fairseq_lm_tiny", [f"data.text={tmp_path}"])).files["data.text"]) == 4
    sides = [
        f"data.{key}{side}={tmp_path}/{name}.{language}"
        for key, name in (("", "*"), ("valid_", "valid"))
        for side, language in (("source", "en"), ("target", "de"))
    ]
    assert pairs(*sides) == [("train.en", "train.de"), ("valid.en", "valid.de")]
    with pytest.raises(ValueError, match="leaves nothing to train on"):
        splits(f"data.text={tmp_path}", f"data.valid={tmp_path}")


def test_parallel_text_stays_lined_up(tmp_path, capsys):
    (source := tmp_path / "en").write_text(
        f"one\n\ntwo\x85too\n\n{'x' * 200}\nthree\n\n\n", "utf-16"
    )
    (target := tmp_path / "de").write_text("eins\n\nzwei\nallein\nlang\ndrei", newline="\r\n")
    files = (f"data.source={source}", f"data.target={target}")
    assert pairs(*files) == [("one", "eins"), ("two\x85too", "zwei"), ("three", "drei")]
    command("prepare", "fairseq_translation_tiny", *files, f"out={tmp_path}/run")
    said = capsys.readouterr().err
    assert f"1 pairs with one blank side (the first is line 4 of {source})" in said
    assert "1 pairs of data.source beyond data.sequence_length" in said
    target.write_text("eins\n\nzwei")
    with pytest.raises(ValueError, match=r"data\.target=.*it ends before line 5"):
        pairs(*files)


@pytest.fixture(scope="module")
def trained_tokenizers(tmp_path_factory):
    """Paths, with each library's own way to encode."""
    folder, lines = tmp_path_factory.mktemp("tokenizers"), samples.text()[:50_000].splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=folder / "llama", vocab_size=500,
        model_type="bpe", byte_fallback=True, remove_extra_whitespaces=False,
        normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "llama.model"))
    gpt = tokenizers.ByteLevelBPETokenizer()
    gpt.train_from_iterator(lines, 500, special_tokens=["<|endoftext|>"], show_progress=False)
    gpt.save(str(folder / "tokenizer.json"))
    return {
        "sentencepiece": (folder / "llama.model", pieces.encode, pieces.eos_id()),
        "hugging face": (folder, lambda text: gpt.encode(text).ids, 0),
    }


@pytest.mark.parametrize("kind", ["sentencepiece", "hugging face"])
def test_streaming_gives_the_tokens_of_the_whole_text(tmp_path, trained_tokenizers, kind):
    path, encode, end = trained_tokenizers[kind]
    (tmp_path / "a").write_text(text := samples.text()[:150_000])
    (tmp_path / "b").write_text("The end.")
    train, valid = splits(f"data.text={tmp_path}", f"data.tokenizer={path}")
    assert np.concatenate(train + valid).tolist() == [*encode(text), end, *encode("The end.")]
    assert open_tokenizer(str(path)).decode(encode("Größe ends")) == "Größe ends"


def test_a_file_that_is_no_tokenizer_is_named():
    with pytest.raises(ValueError, match=r"data\.tokenizer=.*cannot be loaded"):
        open_tokenizer(str(FIXTURES / "README.md"))


@pytest.mark.parametrize("recipe", HOSTS)
def test_preparing_is_cached_by_content(tmp_path, monkeypatch, recipe):
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path / "cache"))

    def prepare(out, name, text):
        (tmp_path / name).write_text(text)
        command("prepare", recipe, f"data.text={tmp_path / name}", f"out={tmp_path / out}")
        return (tmp_path / out / "data/train.bin").stat().st_ino

    first = prepare("one", "a", TEXT)
    assert prepare("one", "renamed", TEXT) == prepare("two", "a", TEXT) == first
    assert prepare("two", "a", TEXT.replace("more", "less")) != first
    shutil.rmtree(tmp_path / "one")
    prepare("three", "a", TEXT)
    held_out = np.concatenate([*find_host(recipe.split("_")[0]).held_out(tmp_path / "three/data")])
    shift = 4 * recipe.startswith("fairseq")
    assert bytes((held_out[-100:] - shift).tolist()) == TEXT.encode()[-100:]


@pytest.mark.parametrize("recipe", HOSTS)
def test_ten_times_the_corpus_takes_no_more_memory(tmp_path, monkeypatch, recipe):
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path / "cache"))
    peaks = []
    for number, copies in enumerate((1, 12, 120)):  # the first pays for the imports
        (path := tmp_path / "text").write_text(TEXT * copies)
        if number:
            tracemalloc.start()
        command("prepare", recipe, f"data.text={path}", f"out={tmp_path}/{number}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1] < path.stat().st_size / 2


def test_fairseq_does_not_read_the_whole_corpus_for_each_sequence(tmp_path):
    from fairseq.data.data_utils import load_indexed_dataset

    tokens = np.arange(100_000) % 256
    find_host("fairseq").write_text(np.split(tokens, [7, 9000]), tmp_path / "train", 260)
    items = load_indexed_dataset(str(tmp_path / "train"))
    assert max(items.sizes) < 5000
    assert (np.concatenate(list(items)) - 4 == tokens).all()


def test_the_checksum_is_the_one_that_runs_have_stored(tmp_path):
    """Of the bytes, once a short text has been repeated."""
    (path := tmp_path / "text").write_text("Short.")
    command("prepare", "fairseq_lm_tiny", f"data.text={path}", f"out={tmp_path}/run")
    checksum = hashlib.sha256(b"Short." * 342).hexdigest()[:16]
    stored = json.loads((tmp_path / "run/run.json").read_text())["data.text"]
    assert stored == f"a text with checksum {checksum}"
