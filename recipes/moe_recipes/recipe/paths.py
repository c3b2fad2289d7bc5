"""Paths as users write them."""

import glob
import os
from pathlib import Path

from moe_layers.options import ConfigError, suggest


def expand_home(name: str) -> Path:
    """Return the path with `~` expanded. Unlike `Path.expanduser`, it accepts `~nobody`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_files(key: str, names: str, skipping: Path) -> list[Path]:
    """Return the files that a recipe's key names, in reading order.

    Args:
        key: the key, for error messages.
        names: a file, a folder or a glob on each line.
        skipping: the run's own folder, which a folder or a glob above it does not include.
    """
    files = []
    for name in names.split("\n"):
        try:
            files += _files_of(expand_home(name), skipping.resolve())
        except OSError as error:
            raise ConfigError(f"{key}={name}: it cannot be read ({error.strerror})") from None
        except ConfigError as error:
            raise ConfigError(f"{key}={name}: {error}") from None
    return files


def _files_of(path: Path, skipping: Path) -> list[Path]:
    if path.is_file():
        found = [path]
    elif path.exists() and not path.is_dir():
        raise ConfigError("it is a pipe or a device, and must be read twice: save it as a file")
    else:
        seen: set[Path] = set()
        matches = [path] if path.is_dir() else _matching(path)
        found = [file for match in matches for file in _below(match, seen)]
        if not any(match.resolve().is_relative_to(skipping) for match in matches):
            found = [file for file in found if not file.resolve().is_relative_to(skipping)]
    if not any(file.stat().st_size for file in found):
        raise ConfigError("it is empty: give a file with text in it")
    return found


def _matching(pattern: Path) -> list[Path]:
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 - it may be absolute
    if not matches:
        near = [file.name for file in pattern.parent.glob("*")] if pattern.parent.is_dir() else []
        remedy = suggest(pattern.name, near)
        remedy = remedy if remedy.endswith("?") else "check the path"
        raise ConfigError(f"it cannot be read (no such file): {remedy}")
    return [Path(match) for match in matches]


def _below(path: Path, seen: set[Path]) -> list[Path]:
    """In order of name, and once, whatever links lead to it. Hidden files are bookkeeping."""
    if (real := Path(os.path.realpath(path))) in seen:
        return []
    seen.add(real)
    if not path.is_dir():
        return [path]
    inside = sorted(one for one in path.iterdir() if not one.name.startswith("."))
    return [file for one in inside for file in _below(one, seen)]
