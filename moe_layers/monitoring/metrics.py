"""`metrics.jsonl`: one line of JSON for each step."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_layers.checkpoint.files.atomic import replacing
from moe_layers.options import ConfigError

Record = dict[str, Any]


def timing_file(metrics: Path) -> Path:
    """Return the path of the steps' times, which lie beside the `metrics` file."""
    return metrics.with_suffix(".timing.jsonl")


def validation_file(metrics: Path) -> Path:
    """Return the path of each language pair's held-out results, beside the `metrics` file."""
    return metrics.with_suffix(".valid.jsonl")


def read_lines(path: Path, start: int = 0) -> tuple[list[str], int]:
    """Return the complete lines of a growing file from byte `start` on, and the byte after them."""
    if not path.exists():
        return [], start
    with path.open("rb") as file:
        file.seek(start)
        content = file.read()
    whole = content[: content.rfind(b"\n") + 1]
    return whole.decode(errors="replace").splitlines(), start + len(whole)


def read_metrics(path: Path, start: int = 0) -> tuple[list[Record], int]:
    """Like `read_lines`, with each line parsed."""
    lines, end = read_lines(path, start)
    return [json.loads(line) for line in lines if line.strip()], end


def each_record(path: Path) -> Iterator[Record]:
    """Yield the records without holding them all. A last line that was cut short is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and line.strip():
                try:
                    record = json.loads(line)
                    record["step"] += 0
                except (ValueError, KeyError, TypeError):
                    raise ConfigError(f"{path}: line {number} is damaged: delete it") from None
                yield record


def read_ends(path: Path) -> tuple[Record, Record] | None:
    """Return the records of the first and the last training step, or None if there is none."""
    records = (record for record in each_record(path) if record["step"])
    first = next(records, None)
    return (first, [first, *collections.deque(records, 1)][-1]) if first else None


def keep_steps_up_to(path: Path, last: int) -> None:
    """Drop the records after step `last`: what an interrupted run logged after its checkpoint."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("w") as file:
        file.writelines(json.dumps(one) + "\n" for one in each_record(path) if one["step"] <= last)


def replace_text(path: Path, text: str) -> None:
    """Write a file atomically: whenever the process dies, it has its old content or the new."""
    with replacing(path) as draft:
        draft.write_text(text)


class MetricsWriter:
    """Appends records to the file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = False

    def write(self, record: Record) -> None:
        """Append a record. The first one replaces all that the file has from its "step" on."""
        if not self._started:
            keep_steps_up_to(self._path, record["step"] - 1)
            self._started = True
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
