"""Where checkpoints lie. The names are those that Megatron's own scripts use."""

from pathlib import Path

from moe_recipes.metrics import replace_text

_TRACKER = "latest_checkpointed_iteration.txt"


def folder_of(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def latest_step(root: Path) -> int:
    return int((root / _TRACKER).read_text()) if (root / _TRACKER).exists() else 0


def mark_latest(root: Path, step: int) -> None:
    replace_text(root / _TRACKER, str(step))
