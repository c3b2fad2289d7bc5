"""Where built libraries and tuned tiles are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("MOE_LAYERS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moe-layers"
