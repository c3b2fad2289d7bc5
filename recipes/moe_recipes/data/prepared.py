"""What a folder of prepared data says about itself."""

import json
from pathlib import Path
from typing import NamedTuple

MARKER = "prepared-by-moe-layers"  # the file that holds a `Prepared` as JSON


class Prepared(NamedTuple):
    """How a folder of data was made. The fields' names are stored."""

    key: str = ""  # of the files and settings that it was made from
    fingerprint: str = ""  # of its tokens
    repeated: bool = False  # whether the held-out text was trained on too
    binarized: str | None = None  # where the host's own data lies, if that is not here
    valid: str | None = None
    left_out: tuple[str, ...] = ()


def describe(folder: Path) -> Prepared:
    """Return what `folder` says about itself; an empty `Prepared` if it holds no prepared data."""
    try:
        return Prepared(**json.loads((folder / MARKER).read_text()))
    except (OSError, ValueError, TypeError):
        return Prepared()
