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
    path = Path(name).expanduser()
    if not path.exists():
        raise ConfigError(f"{name} does not exist: give a run's `out`, or a checkpoint")
    if (path / "checkpoints").is_dir():
        path /= "checkpoints"
    if (tracker := path / "latest_checkpointed_iteration.txt").is_file():
        latest = tracker.read_text().strip()
        path /= f"iter_{int(latest):07d}" if latest.isdecimal() else latest
    elif (path / "checkpoint_last.pt").is_file():
        path /= "checkpoint_last.pt"
    if not (path.is_file() or (path / "metadata.json").is_file()):
        raise ConfigError(
            f"{path} holds no checkpoint: give a run's `out`, a fairseq .pt file, "
            "or a Megatron folder in the torch_dist format"
        )
    run = path.resolve().parent.parent
    data = run / "data" if (run / "run.json").is_file() and (run / "data").is_dir() else None
    return Saved("fairseq" if path.is_file() else "megatron", path, data)
