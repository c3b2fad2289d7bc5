"""What a folder of prepared data says about itself."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from moe_recipes.recipe.schema import BLEND_FOLDER

MARKER = "prepared-by-moe-layers"  # the file that holds a `Prepared` as JSON
# How files become a host's data. A run keeps the version that it began with, and so its data order.
# 1 is that of moe-layers 0.1: it knows no tables and no README, and gives Megatron one document.
VERSION = 2


class Prepared(NamedTuple):
    """How a folder of data was made. The fields' names are stored."""

    key: str = ""  # of the files and settings that it was made from
    fingerprint: str = ""  # of its tokens
    repeated: bool = False  # whether the held-out text was trained on too
    binarized: str | None = None  # where the host's own data lies, if that is not here
    valid: str | None = None
    left_out: tuple[str, ...] = ()
    version: int = 1
    checksums: dict[str, int] | None = None  # of its files, by name
    # The weights of `data.blend`, by name, in its order. Its corpora are in `corpus_folders`.
    # If all are binarised, `binarized` is the first one's.
    blend: dict[str, float] | None = None


def describe(folder: Path) -> Prepared:
    """Return what `folder` says about itself; an empty `Prepared` if it holds no prepared data."""
    try:
        return Prepared(**json.loads((folder / MARKER).read_text()))
    except (OSError, ValueError, TypeError):
        return Prepared()


def corpus_folders(folder: Path) -> dict[str, Path]:
    """Return, by name, the prepared data of each corpus of the blend in `folder`, if it is one."""
    return {name: folder / BLEND_FOLDER / name for name in describe(folder).blend or ()}


def _checksum(path: Path, fingerprint: str) -> int:
    """It starts from the fingerprint, so that damage to that shows too."""
    checksum = zlib.crc32(str(fingerprint).encode())
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
    return checksum


def with_checksums(made: Prepared, folder: Path) -> Prepared:
    """Return `made` with the checksums of the files in `folder`."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != MARKER)
    return made._replace(checksums={one.name: _checksum(one, made.fingerprint) for one in files})


def damage_in(folder: Path, made: Prepared, skipping: tuple[str, ...] = ()) -> str | None:
    """Say which file is not as it was written, or return None.

    Args:
        folder: the prepared data.
        made: what it says about itself.
        skipping: the beginnings of the names of files that need not be read.
    """
    for name, checksum in (made.checksums or {}).items():
        try:
            if name.startswith(skipping) or _checksum(folder / name, made.fingerprint) == checksum:
                continue
        except OSError:
            return f"{folder / name} is missing or cannot be read"
        return f"{folder / name} is truncated or altered"
    return None
