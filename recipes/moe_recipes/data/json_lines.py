"""Corpora in JSON Lines: one document on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_layers.options import ConfigError, suggest


def is_json_lines(path: Path) -> bool:
    """Return whether the file's name says JSON Lines, compressed or not."""
    return bool(re.search(r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zstd?))?$", path.name.lower()))


def json_texts(lines: Iterable[str], key: str) -> Iterator[str]:
    """Yield the field `key` of each line, and "" for a blank line. A bad line is refused."""
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line) if line.strip() else {key: ""}
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"line {number} is not JSON ({getattr(error, 'msg', error)}): "
                "write one whole object on each line"
            ) from None
        if not isinstance(record, dict):
            raise ConfigError(f'line {number} is no object: write {{"{key}": "..."}} on each line')
        if key not in record:
            raise ConfigError(
                f"line {number} has no {key!r}: set data.text_key; {suggest(key, record)}"
            )
        if not isinstance(text := record[key], str):
            raise ConfigError(f"line {number}: {key!r} is not text: mend or remove the line")
        if re.search("[\ud800-\udfff]", text):
            raise ConfigError(f"line {number} holds half a character: mend or remove the line")
        yield text.replace("\r\n", "\n").replace("\r", "\n")
