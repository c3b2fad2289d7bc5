"""Parquet and Arrow, and Zstandard as public corpora use it."""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from xopen import zstd

from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.recipe.loading import load

TEXTS = [f"Größe {number}\n" + "long " * (number % 7) for number in range(300)]
SAVED = [None, *(text.replace("\n", "\r\n") for text in TEXTS), " ", None]


def documents(path, *settings):
    corpus = Corpus(load("fairseq_lm_tiny", [f"data.text={path}", *settings]))
    corpus.check_beginning()
    return np.concatenate([*corpus.train(), *corpus.valid()]).tobytes().decode().split("\0")


def save(path, table, kind):
    if kind == "parquet":
        parquet.write_table(table, path, row_group_size=200, compression="zstd")
        return path
    new = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression="lz4" if kind == "feather" else None)
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=200)
    return path


@pytest.mark.parametrize("kind", ["parquet", "stream", "file", "feather"])
def test_every_type_of_text_column_gives_its_documents(tmp_path, kind):
    plain = pa.array(SAVED)
    columns = {
        "id": pa.array(range(len(SAVED))),
        "text": plain,
        "large": pa.array(SAVED, pa.large_string()),
        "bytes": plain.cast(pa.binary()),
        "coded": plain.dictionary_encode(),
        "a.b": plain,
        "meta": pa.array([text and {"n": 1, "in": {"body": text}} for text in SAVED]),
    }
    if kind != "parquet":  # older versions of pyarrow cannot write it there
        columns["view"] = pa.array(SAVED, pa.string_view())
    path = save(tmp_path / "shard-00", pa.table(columns), kind)
    for name in columns.keys() - {"id", "meta"} | {"meta.in.body"}:
        assert documents(path, f"data.text_key={name}") == TEXTS, name
    for name, message in (("id", "holds int64, not text"), ("meta.in.bod", "mean meta.in.body")):
        with pytest.raises(ConfigError, match=message):
            documents(path, f"data.text_key={name}")
    with pytest.raises(ConfigError, match=r"data\.format=jsonl: set that to null"):
        documents(path, "data.format=jsonl")
    path.write_bytes((whole := path.read_bytes())[:-300])
    with pytest.raises(ConfigError, match="cut short"):
        documents(path)
    path.write_bytes(gzip.compress(whole))
    with pytest.raises(ConfigError, match="unpack it"):
        documents(path)


def test_a_row_that_is_not_utf_8_is_named(tmp_path):
    rows = pa.array([b"good"] * 200 + [b"\xff"]).view(pa.string())
    with pytest.raises(ConfigError, match="row 201: 'text' is not UTF-8"):
        documents(save(tmp_path / "a.arrow", pa.table({"text": rows}), "stream"))


def test_streams_joined_into_one_file_are_refused(tmp_path):
    path = save(tmp_path / "a.arrow", pa.table({"text": TEXTS}), "stream")
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(ConfigError, match="more follows"):
        documents(path)


def test_only_the_shards_of_a_saved_data_set_are_read(tmp_path):
    names = [f"data-0000{at}-of-00002.arrow" for at in range(2)]
    for name, texts in zip([*names, "cache-1f.arrow"], [TEXTS[:9], TEXTS[9:], ["x"]], strict=True):
        save(tmp_path / name, pa.table({"text": texts}), "stream")
    state = {"_data_files": [{"filename": name} for name in names], "_split": None}
    (tmp_path / "state.json").write_text(json.dumps(state, indent=2))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"features": {}}, indent=2))
    assert documents(tmp_path) == documents(tmp_path / "*", "data.format=arrow") == TEXTS
    assert documents(tmp_path / "*.arrow") == TEXTS
    (tmp_path / names[1]).unlink()
    with pytest.raises(ConfigError, match=r"00001-of-00002\.arrow, which is missing"):
        documents(tmp_path)


def test_sparks_own_files_are_left_out(tmp_path):
    save(tmp_path / "part-0.snappy.parquet", table := pa.table({"text": TEXTS}), "parquet")
    parquet.write_metadata(table.schema, tmp_path / "_common_metadata")
    (tmp_path / "_SUCCESS").write_text('{"committer": "magic"}\n')
    (attempt := tmp_path / "_temporary/0").mkdir(parents=True)
    save(attempt / "part-0.snappy.parquet", table, "parquet")
    assert documents(tmp_path) == TEXTS


def test_a_translation_has_its_languages_in_one_struct(tmp_path):
    rows = [{"en": "one", "de": "eins"}, {"en": "alone", "de": None}, {"en": "two", "de": "zwei"}]
    path = save(tmp_path / "a.parquet", pa.table({"translation": rows}), "parquet")
    (other := tmp_path / "de.txt").write_text("eins\n\nzwei\n")
    for target in (
        [f"data.target={path}", "data.target_key=translation.de"],
        [f"data.target={other}"],
    ):
        source = [f"data.source={path}", "data.source_key=translation.en"]
        (corpus := Corpus(load("fairseq_translation_tiny", source + target))).check_beginning()
        pairs = [[*map(bytes, pair)] for pair in [*corpus.train(), *corpus.valid()]]
        assert pairs == [[b"one", b"eins"], [b"two", b"zwei"]]
        assert sum(corpus.notes.values()) == 1


def test_zstandard_may_have_many_frames_a_long_window_and_frames_to_skip(tmp_path):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
    frames = []
    for part in (lines[:1001], lines[1001:]):
        compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
        frames.append(compressor.compress(part) + compressor.flush())
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(frames[0])
    as_pzstd = [struct.pack("<3I", 0x184D2A50, 4, len(frame)) + frame for frame in frames]
    for saved in (frames, as_pzstd):
        (path := tmp_path / "a.jsonl.zst").write_bytes(b"".join(saved))
        assert documents(path) == TEXTS
        path.write_bytes(b"".join(saved)[:-9])
        with pytest.raises(ConfigError, match="cut short"):
            documents(path)
