"""Corpora in JSON Lines: one document on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from moe_layers.options import ConfigError, suggest


def json_texts(lines: Iterable[str], field: str, key: str) -> Iterator[str]:
    """Yield a field of each line, and "" for a blank line. A bad line is refused.

    Args:
        lines: the file's.
        field: the field's name, or a dotted path to it, such as `translation.en`.
        key: the recipe's key that names the field.
    """
    begun = False
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            yield ""
            continue
        if not begun:
            _refuse_plain_json(line.strip(), number, field)
        begun = True
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"line {number} is not JSON ({getattr(error, 'msg', error)}): "
                "write one whole object on each line"
            ) from None
        if not isinstance(record, dict):
            raise ConfigError(
                f'line {number} is no object: write {{"{field}": "..."}} on each line'
            )
        if field not in record and field not in (record := _by_path(record)):
            raise ConfigError(
                f"line {number} has no {field!r}: set {key}; {suggest(field, record)}"
            )
        if not isinstance(text := record[field], str):
            raise ConfigError(f"line {number}: {field!r} is not text: mend or remove the line")
        if re.search("[\ud800-\udfff]", text):
            raise ConfigError(f"line {number} holds half a character: mend or remove the line")
        yield text.replace("\r\n", "\n").replace("\r", "\n")


def _refuse_plain_json(first: str, number: int, field: str) -> None:
    if first.startswith("["):
        raise ConfigError(
            f"line {number} is no object, but begins a JSON array, and that is not JSON Lines: "
            f'write {{"{field}": "..."}} on each line, as `jq -c \'.[]\' FILE` does'
        )
    if first.endswith(("{", "[", ",")) and first.startswith("{"):
        raise ConfigError(
            "it is indented JSON, and not JSON Lines: write one whole object on each line, "
            "as `jq -c . FILE` does"
        )


def _by_path(record: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in record.items():
        inner = _by_path(value) if isinstance(value, dict) else {}
        found |= {f"{name}.{path}": leaf for path, leaf in inner.items()} or {name: value}
    return found
