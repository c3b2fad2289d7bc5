"""The files that Hugging Face `datasets`, Spark and Dask save beside the data itself."""

import json
import re
from pathlib import Path

_STATE = "state.json"
_FIRST_SHARD = "data-00000-of-"  # `FOLDER/*.arrow` finds this, and not the state
_BESIDE_PARQUET = re.compile(r"_(SUCCESS|metadata|common_metadata|(started|committed)_\d+)")
_UNCOMMITTED = "_temporary"  # Spark's folder for attempts, which failed or repeat a finished part


def _listed_in(state: Path) -> set[str] | None:
    try:
        return {file["filename"] for file in json.loads(state.read_bytes())["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError):
        return None  # some other file of that name


def bookkeeping(files: list[Path]) -> list[Path]:
    """Return those of `files` that are not data.

    In a folder of `save_to_disk` that is all that its state does not list, such as the results
    that `map` caches there.
    """
    marks = (file for file in files if file.name.startswith((_STATE, _FIRST_SHARD)))
    listed = {file.parent: _listed_in(file.parent / _STATE) for file in marks}
    has_parquet = any(one.suffix == ".parquet" and _UNCOMMITTED not in one.parts for one in files)
    return [
        file
        for file in files
        if ((names := listed.get(file.parent)) is not None and file.name not in names)
        or (has_parquet and (_BESIDE_PARQUET.fullmatch(file.name) or _UNCOMMITTED in file.parts))
    ]


def missing(files: list[Path]) -> list[Path]:
    """Return the shards that a folder of `save_to_disk` among `files` lists, and lacks."""
    states = (file for file in files if file.name == _STATE)
    shards = (state.parent / name for state in states for name in sorted(_listed_in(state) or ()))
    return [shard for shard in shards if not shard.exists()]
