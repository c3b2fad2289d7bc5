"""Which of our script's checkpoints stay: the last few, and the one that validated best."""

import math
import re
import shutil
import sys
from pathlib import Path

from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.monitoring.metrics import replace_text

_LOSS_FILE = "valid_loss.txt"
_DOOMED = ".deleting-"


def record_loss(folder: Path, loss: float) -> None:
    """Store the held-out loss in a checkpoint, where it outlives the metrics file."""
    replace_text(folder / _LOSS_FILE, f"{loss!r}\n")


def _loss_of(folder: Path) -> float:
    try:
        return float((folder / _LOSS_FILE).read_bytes())
    except FileNotFoundError:
        return math.nan
    except ValueError:
        raise DamagedError(f"{folder / _LOSS_FILE} holds no number: mend or delete it") from None


def _saved(root: Path, latest: int) -> dict[int, Path]:
    """By step. A later one is from before a rollback, and a link is its user's."""
    named = {re.fullmatch(r"iter_(\d{7,})", path.name): path for path in root.iterdir()}
    steps = {int(name[1]): path for name, path in named.items() if name and not path.is_symlink()}
    return {step: steps[step] for step in sorted(steps) if step <= latest}


def best_step(root: Path, latest: int) -> int | None:
    """The step, up to `latest`, whose checkpoint in `root` has the lowest loss. None has none."""
    losses = {step: _loss_of(folder) for step, folder in _saved(root, latest).items()}
    finite = [step for step, loss in losses.items() if math.isfinite(loss)]
    return min(finite, key=losses.__getitem__, default=None)


def prune(root: Path, latest: int, keep: int) -> None:
    """Delete all but the last `keep` and the best. That of step `latest` must be whole."""
    try:
        saved = _saved(root, latest)
        # Megatron writes this file last.
        whole = [step for step, folder in saved.items() if (folder / "metadata.json").exists()]
        for step in saved.keys() - {*whole[-keep:], best_step(root, latest)}:
            # Half deleted, it must not look like a checkpoint.
            saved[step].rename(root / f"{_DOOMED}{latest}-{step}")
        for folder in root.glob(f"{_DOOMED}*"):
            shutil.rmtree(folder)
    except (OSError, DamagedError) as error:  # no reason to lose the run
        print(f"moe-layers: older checkpoints were not deleted: {error}", file=sys.stderr)
