"""JSON Lines under any name, tables, and what lies beside the data in a data set's folder."""

import csv
import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest

from moe_recipes.data.corpus import Corpus
from moe_recipes.recipe.loading import load
from support.commands import command, refusal

TEXTS = ["Größe; a, b", 'He said "no".', "two\nlines\tand a tab", "long " * 30_000]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n".encode()
PAIRS = [('"Yes," he said.', "„Ja“, sagte er."), ("two", "zwei"), ("three", "drei")]


def read(recipe, *settings):
    corpus = Corpus(load(recipe, settings))
    corpus.check_beginning()
    return [*corpus.train(), *corpus.valid()]


def documents(path, *settings):
    runs = read("fairseq_lm_tiny", f"data.text={path}", *settings)
    return np.concatenate(runs).tobytes().decode().split("\0")


def pairs(path, *settings):
    found = read(
        "fairseq_translation_tiny", f"data.source={path}", f"data.target={path}", *settings
    )
    return [tuple(bytes(side).decode() for side in pair) for pair in found]


def write_table(path, rows, **options):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.mark.parametrize(
    "ending",
    [
        *("jsonl.00", "jsonl-00000-of-00002", "jsonlines", "jl", "JSONL", "jsonl.aa", "jsonl07"),
        *("json.gz.1", "ndjson.part3", "jsonl-00001-of-00002.gz"),
    ],
)
def test_json_lines_are_known_under_a_shards_name(tmp_path, ending):
    (path := tmp_path / f"a.{ending}").write_bytes(
        gzip.compress(LINES) if "gz" in ending else LINES
    )
    assert documents(path) == TEXTS


def test_the_format_key_settles_any_other_name(tmp_path):
    (path := tmp_path / "part-00000").write_bytes(LINES)
    with pytest.raises(ValueError, match=r"begins like JSON Lines.*data\.format=jsonl"):
        documents(path)
    assert documents(path, "data.format=jsonl") == TEXTS
    assert documents(path.rename(tmp_path / "a.jsonl"), "data.format=text") == [LINES.decode()]


@pytest.mark.parametrize("start", ["Word, text, more\nand, so, on\n", "[1] {a}: b\n", '"text'])
def test_prose_is_taken_for_no_table_and_no_json(tmp_path, start):
    (path := tmp_path / "a.txt").write_text(text := start + "Text. " * 9000)
    assert documents(path) == [text]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_column_of_a_csv_file_gives_the_documents(tmp_path, delimiter, quoting):
    header, rows = ["id", "Body", "note"], [[7, text, ""] for text in TEXTS]
    table = [[], header, *rows[:2], ["", "", ""], header, *rows[2:]]
    path = write_table(tmp_path / "a.csv", table, delimiter=delimiter, quoting=quoting)
    assert documents(path, "data.text_key=body") == TEXTS
    write_table(path, rows, delimiter=delimiter, quoting=quoting)
    assert documents(path, "data.text_key=2") == TEXTS


def test_one_file_holds_both_languages(tmp_path):
    named = ("data.source_key=en", "data.target_key=de")
    (path := tmp_path / "a.tsv").write_text(rows := "".join(f"{de}\t{en}\n" for en, de in PAIRS))
    assert pairs(path, "data.source_key=2", "data.target_key=1") == PAIRS
    path.write_text(f"de\ten\n{rows}")
    assert pairs(path, *named) == PAIRS
    assert pairs(write_table(tmp_path / "a.csv", [("en", "de"), *PAIRS]), *named) == PAIRS
    for other in (path, tmp_path / "a.txt"):
        other.write_text(rows)
        with pytest.raises(ValueError, match=r"learn to copy.*data\.source_key and data\.target"):
            pairs(other)
    for text in (rows, rows.replace("\t", " ||| ")):
        for name in ("a.txt", "copy.txt"):
            (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match="learn to copy"):
            pairs(other, f"data.target={tmp_path / 'copy.txt'}")
    with pytest.raises(ValueError, match=r"data\.text_key=2 names a column.*set data\.format"):
        documents(other, "data.text_key=2")

    write_table(path, [("en", "de"), *PAIRS], delimiter="\t")
    with pytest.raises(ValueError, match="line 2 has quotes around a cell"):
        pairs(path, *named)
    assert pairs(path, *named, "data.format=csv") == PAIRS
    write_table(path, [("en", "de"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL)
    assert pairs(path, *named) == PAIRS

    records = (json.dumps({"translation": {"en": en, "de": de}}) for en, de in PAIRS)
    (path := tmp_path / "a.jsonl").write_text("\n".join(records))
    assert pairs(path, "data.source_key=translation.en", "data.target_key=translation.de") == PAIRS


def test_a_run_says_what_it_reads_of_a_folder(tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.jsonl").write_bytes(LINES)
    for name in (
        "README.md",
        "README_zh.md",
        "LICENSE",
        ".gitattributes",
        "a.dvc",
        "dataset_infos.json",
    ):
        (folder / name).write_text(name * 999)
    assert documents(folder) == documents(folder / "*") == TEXTS
    assert documents(folder / "*E.md") == ["README.md" * 999]
    command("prepare", "fairseq_lm_tiny", f"data.text={folder}", f"out={tmp_path}/run")
    reads, left_out = capsys.readouterr().err.splitlines()[:2]
    assert reads == f"data: data.text reads 'text' of 1 JSON Lines file: {folder}/a.jsonl"
    assert all(word in left_out for word in ("left out", "README.md", ".gitattributes"))


def tar():
    with tarfile.open(fileobj=(saved := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return saved.getvalue()


def zipped():
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return saved.getvalue()


WRONG = {
    "z.parquet": (POINTER, "Git LFS pointer"),
    "z.jsonl": (POINTER, "git lfs pull"),
    "z.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a PNG image"),
    "z.pdf": (b"%PDF-1.7\n%\xe2\xe3", "a PDF file"),
    "z.arrow": (b"\xff\xff\xff\xff\x78\0\0\0", "cut short or not Arrow"),
    "z.tar.gz": (tar(), "a tar archive"),
    "z.bmp": (b"BM6\xff\0\0\0\0", "a binary file"),
    "z.txt": (b"/annex/objects/SHA256E-s9--00.txt\n", "git annex get"),
    "z.dat": (json.dumps([{"text": "a"}], indent=2).encode(), "like a JSON array"),
    "z1.dat": (json.dumps({"text": "a"}, indent=2).encode(), "or indented JSON"),
    "z.csv.aa": (b"id,text\n1,a", "like a table with the column 'text'"),
    "z.zip": (zipped(), "a ZIP file"),
    "z.json": (json.dumps([{"text": "a"}], indent=2).encode(), "a JSON array"),
    "z1.json": (json.dumps({"text": "a"}, indent=2).encode(), "it is indented JSON"),
    "z.csv": (b"id,texts\n1,a", "no column 'text': set data.text_key (did you mean texts?)"),
    "z1.csv": (b"text,text\na,b", "two columns"),
    "z2.csv": (b"id,text\n1,a, b", "line 2 has 3 columns, and line 1 has 2"),
    "z3.csv": (b'id,text\n1,"a\n2,b', "the row at line 2 is not CSV"),
    "z.tsv": (b"text\tid\nalone", "line 2 has 1 columns"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_folders_last_file_is_refused_with_the_true_cause_before_any_work(tmp_path, name):
    (tmp_path / "a.txt").write_text("Text. " * 50_000)
    (tmp_path / name).write_bytes(WRONG[name][0])
    said = refusal("train", "fairseq_lm_tiny", f"data.text={tmp_path}", "--slurm", tmp_path / "job")
    assert f"data.text={tmp_path / name}: " in said
    assert WRONG[name][1] in said
