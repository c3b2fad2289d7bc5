"""Atomic writes: whenever a process dies, a path holds its old content or the new."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def flush(path: Path) -> None:
    """Call fsync, so that a write outlives a crash of the machine.

    Args:
        path: a file or a folder.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a path if it exists.

    Args:
        path: a file, or a folder with all that it holds.
    """
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Name the hidden path under which a result is written.

    Args:
        path: where the result will be.

    Returns:
        A path in the same folder.
    """
    return path.with_name(f".{path.name}.unfinished")


def publish(draft: Path, path: Path) -> None:
    """Flush a draft and rename it.

    A folder cannot be renamed over another, so an old one is moved aside for an instant.

    Args:
        draft: the finished file or folder.
        path: its final name. What is there is replaced.
    """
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
    """Write a file or a folder atomically. After an error, `path` is as it was.

    Args:
        path: the final name.

    Yields:
        The path to write to.
    """
    remove(draft := draft_of(path))
    try:
        yield draft
        publish(draft, path)
    finally:
        remove(draft)
