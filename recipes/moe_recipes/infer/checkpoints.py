"""Find the checkpoint that a path stands for."""

from pathlib import Path
from typing import NamedTuple

from moe_layers.options import ConfigError


class Saved(NamedTuple):
    host: str
    checkpoint: Path
    data: Path | None  # the prepared corpus, if the checkpoint lies in a recipe's `out`


def locate(name: str | Path) -> Saved:
    """`name` is a recipe's `out`, a host's folder of checkpoints, or one checkpoint."""
    from moe_layers.convert.finding import find  # it loads torch

    host, path = find(name)
    if host not in ("fairseq", "megatron"):
        raise ConfigError(
            f"{path} is a {host} checkpoint: make it one of a host with `moe-layers convert`"
        )
    run = path.resolve().parent.parent
    data = run / "data" if (run / "run.json").is_file() and (run / "data").is_dir() else None
    return Saved(host, path, data)
