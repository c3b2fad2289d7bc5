"""Whenever a process dies, a name holds the old content or the new."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def flush(path: Path) -> None:
    """To the disk, so that a crash of the machine cannot undo it either."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


def publish(draft: Path, path: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside for an instant."""
    for entry in (*draft.rglob("*"), draft):
        flush(entry)
    old = path.with_name(f".{path.name}.replaced")
    if path.exists() and (path.is_dir() or draft.is_dir()):
        remove(old)
        path.rename(old)
    draft.replace(path)
    flush(path.parent)
    remove(old)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the name under which to write a file or a folder."""
    remove(draft := draft_of(path))
    try:
        yield draft
        publish(draft, path)
    finally:
        remove(draft)
