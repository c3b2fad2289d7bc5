"""The oldest Triton that we support, which `tools/setup-venv` puts beside the pinned one."""

import sys
from importlib.metadata import version
from pathlib import Path

OLDEST_TRITON = "3.6.0"


def oldest_triton():
    """The start of a command that runs Python with it."""
    if version("triton") == OLDEST_TRITON:
        return [sys.executable]
    folder = Path(sys.prefix) / "oldest-triton"
    assert folder.is_dir(), f"{folder} is missing: run `make setup`"
    return ["sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" exec "$@"', folder, sys.executable]
