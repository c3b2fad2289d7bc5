"""Which format a corpus's file has: the one that `data.format` states, or else its name's."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes import text_files
from moe_recipes.data.readers import json_lines, tables
from moe_recipes.recipe.schema import Data

NAMES = {"text": "plain text", "jsonl": "JSON Lines", "csv": "CSV", "tsv": "TSV"}
NAMES |= {"parquet": "Parquet", "arrow": "Arrow"}
COLUMNAR = {"parquet": text_files.PARQUET, "arrow": text_files.ARROW}  # by their first bytes
_COMPRESSED = "gz|gzip|bz2|xz|zstd?"
_ENDINGS = rf"(?:[._-](?:{_COMPRESSED}|of|part|shard|chunk)|[._-]?\d)*$"
_BY_NAME = {
    # `split` appends letters, which on a table's name could be a language.
    "jsonl": rf"\.(?:jsonl|jsonlines|ndjson|ldjson|jl|json)(?:[._-]?a[a-z]{{1,3}})?{_ENDINGS}",
    "csv": rf"\.csv{_ENDINGS}",
    "tsv": rf"\.(?:tsv|tab){_ENDINGS}",
    "parquet": r"\.(?:parquet|parq)$",
    "arrow": r"\.(?:arrows?|feather)$",
}
_JSON_LINES_IN_0_1 = r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zstd?))?$"
_ANNEX_POINTER = re.compile(r"/annex/objects/\S+\n?\Z")
_POINTER = re.compile(r"version https://\S+/spec/v1\n(?:.*\n)*?oid sha256:")
_JSON_OBJECT = re.compile(r'\s*\{ *"[^"\n]*" *:(?:.*\} *\n|.*\Z)')
_OTHER_JSON = re.compile(r'\s*(?:\[\s*\{|\{ *\n)\s*"[^"\n]*" *:')  # an array, or indented


def beginning_of(path: Path) -> str:
    """Return the first block of a file's text. A file that is not text is refused."""
    blocks = text_files.text_blocks(path)
    with contextlib.closing(blocks):
        return next(blocks, "")


def format_of(path: Path, stated: str | None, column: str) -> str:
    """Return a key of `NAMES`. A file that would be misread is refused.

    Args:
        path: a file of the corpus.
        stated: `data.format`.
        column: the one that would be read, if it is a table.
    """
    start = text_files.first_bytes(path)
    for found in (name for name, mark in COLUMNAR.items() if re.match(mark, start)):
        if stated not in (None, found):
            raise ConfigError(
                f"it is a file in {NAMES[found]}, and data.format={stated}: set that to null"
            )
        return found
    if _POINTER.match(beginning := beginning_of(path)):
        raise ConfigError(
            "it is a Git LFS pointer, and the data itself was never downloaded: "
            "run `git lfs pull`, or leave the file out"
        )
    if _ANNEX_POINTER.match(beginning):
        raise ConfigError("it is a git-annex pointer: run `git annex get`, or leave the file out")
    named = (name for name, pattern in _BY_NAME.items() if re.search(pattern, path.name.lower()))
    if format := stated or next(named, None):
        return format
    if _JSON_OBJECT.match(beginning):
        raise ConfigError(
            "it begins like JSON Lines, but its name does not say so: set data.format=jsonl, "
            "or data.format=text to train on the JSON itself"
        )
    if _OTHER_JSON.match(beginning):
        raise ConfigError(
            "it begins like a JSON array or indented JSON: write one object on each line of a "
            ".jsonl file, or set data.format=text to train on the JSON itself"
        )
    if tables.has_header(beginning, column):
        raise ConfigError(
            f"it begins like a table with the column {column!r}, but its name does not say so: "
            "set data.format=csv or tsv, or data.format=text to train on the whole table"
        )
    return "text"


def format_in_0_1(path: Path) -> str:
    """Return the format in which version 0.1 read a file."""
    return "jsonl" if re.search(_JSON_LINES_IN_0_1, path.name.lower()) else "text"


def field_key(data: Data, key: str) -> str:
    """Return the name in `data` that holds the field or column for `key`, such as "data.source"."""
    name = key.removeprefix("data.").removeprefix("valid_") + "_key"
    return name if getattr(data, name, None) else "text_key"


def texts_in(
    path: Path, format: str, data: Data, key: str, progress: text_files.Progress = int
) -> Iterator[str]:
    """Yield the text of each record of a file, and "" for a blank one.

    Args:
        path: the file.
        format: a key of `NAMES`. In plain text, a record is a line.
        data: names the field or the column.
        key: the key that names the file, such as "data.source".
        progress: is told of the file's bytes.
    """
    field = getattr(data, field_key(data, key))
    translates = key.endswith(("source", "target"))
    setting = "data.source_key and data.target_key" if translates else "data.text_key"
    if format in COLUMNAR:
        from moe_recipes.data.readers import columnar  # it loads pyarrow

        return columnar.column_texts(path, format, field, setting, progress)
    lines = text_files.text_lines(path, progress)
    if format == "jsonl":
        return json_lines.json_texts(lines, field, setting)
    if format == "csv":
        return tables.csv_texts(lines, field, setting)
    if format == "tsv":
        return tables.tsv_texts(lines, field, setting, stated=bool(data.format))
    return lines
