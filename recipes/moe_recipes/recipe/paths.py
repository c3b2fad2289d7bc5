"""Paths as users write them."""

import glob
import os
import re
from pathlib import Path

from moe_layers.options import ConfigError, suggest

# What a data set's folder holds beside its data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?"
    r"|readme[._-][\w-]+\.(md|rst)|licen[cs]e-(apache|mit)|data(set)?[_-]?card\.md|.+\.dvc"
    r"|dataset_(infos?|dict)\.json|(md5|sha\d+)sums(\.txt)?|thumbs\.db|desktop\.ini|__macosx",
    re.IGNORECASE,
)


def expand_home(name: str) -> Path:
    """Return the path with `~` expanded. Unlike `Path.expanduser`, it accepts `~nobody`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_files(
    key: str, names: str, skipping: Path, left_out: list[Path] | None = None
) -> list[Path]:
    """Return the files that a recipe's key names, in reading order.

    Args:
        key: the key, for error messages.
        names: a file, a folder or a glob on each line.
        skipping: the run's own folder, which a folder or a glob above it does not include.
        left_out: if given, a folder or `FOLDER/*` does not include a README and the like. Those,
            and hidden files, are added to this list.
    """
    files = []
    for name in names.split("\n"):
        try:
            files += _files_of(expand_home(name), skipping.resolve(), left_out)
        except OSError as error:
            raise ConfigError(f"{key}={name}: it cannot be read ({error.strerror})") from None
        except ConfigError as error:
            raise ConfigError(f"{key}={name}: {error}") from None
    return files


def _files_of(path: Path, skipping: Path, left_out: list[Path] | None) -> list[Path]:
    if path.is_file():
        found = [path]
    elif path.exists() and not path.is_dir():
        raise ConfigError("it is a pipe or a device, and must be read twice: save it as a file")
    else:
        seen: set[Path] = set()
        matches = [path] if path.is_dir() else _matching(path)
        matches = _only_data(matches, left_out) if path.name in ("*", "**", "*.*") else matches
        found = [file for match in matches for file in _below(match, seen, left_out)]
        if not any(match.resolve().is_relative_to(skipping) for match in matches):
            found = [file for file in found if not file.resolve().is_relative_to(skipping)]
    if not any(file.stat().st_size for file in found):
        but = f" but for {left_out[-1].name}, which is left out" if left_out and not found else ""
        raise ConfigError(f"it is empty{but}: give a file with text in it")
    return found


def _matching(pattern: Path) -> list[Path]:
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 - it may be absolute
    if not matches:
        near = [file.name for file in pattern.parent.glob("*")] if pattern.parent.is_dir() else []
        remedy = suggest(pattern.name, near)
        remedy = remedy if remedy.endswith("?") else "check the path"
        raise ConfigError(f"it cannot be read (no such file): {remedy}")
    return [Path(match) for match in matches]


def _only_data(paths: list[Path], left_out: list[Path] | None) -> list[Path]:
    kept = []
    for path in paths:
        if not path.name.startswith(".") and (
            left_out is None or not _NOT_DATA.fullmatch(path.name)
        ):
            kept.append(path)
        elif left_out is not None:
            left_out.append(path)
    return kept


def _below(path: Path, seen: set[Path], left_out: list[Path] | None) -> list[Path]:
    """In order of name, and once, whatever links lead to it."""
    if (real := Path(os.path.realpath(path))) in seen:
        return []
    seen.add(real)
    if not path.is_dir():
        return [path]
    inside = _only_data(sorted(path.iterdir()), left_out)
    return [file for one in inside for file in _below(one, seen, left_out)]
