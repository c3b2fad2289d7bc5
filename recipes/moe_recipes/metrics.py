"""`metrics.jsonl`: one line of JSON for each step."""

import json
from pathlib import Path
from typing import Any

from moe_layers.checkpoint.files.atomic import replacing


def read_lines(path: Path, start: int = 0) -> tuple[list[str], int]:
    """The whole lines of a growing file from byte `start` on, and the byte at which they end."""
    if not path.exists():
        return [], start
    with path.open("rb") as file:
        file.seek(start)
        content = file.read()
    whole = content[: content.rfind(b"\n") + 1]
    return whole.decode(errors="replace").splitlines(), start + len(whole)


def read_metrics(path: Path, start: int = 0) -> tuple[list[dict[str, Any]], int]:
    lines, end = read_lines(path, start)
    return [json.loads(line) for line in lines if line.strip()], end


def keep_steps_up_to(path: Path, last: int) -> None:
    """Drop what an interrupted run logged after its last checkpoint."""
    records, _ = read_metrics(path)
    kept = "".join(json.dumps(record) + "\n" for record in records if record["step"] <= last)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, kept)


def replace_text(path: Path, text: str) -> None:
    """Leaves the old content or the new, whenever the process dies."""
    with replacing(path) as draft:
        draft.write_text(text)


class MetricsWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = False

    def write(self, record: dict[str, Any]) -> None:
        if not self._started:
            keep_steps_up_to(self._path, record["step"] - 1)
            self._started = True
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
