"""`--moe-keep-checkpoints`: the last N saves, beside `checkpoint_best.pt` and `checkpoint_last.pt`.

`--keep-interval-updates` does not count a save at an epoch's end or at a stop, which has no number.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils

from moe_fairseq.config import flags

logger = logging.getLogger(__name__)


def refusals_of(cfg: Any) -> Iterator[str]:
    """What `--moe-keep-checkpoints` cannot honour, in fairseq's whole config."""
    if not flags.read(cfg.model, "moe_keep_checkpoints"):
        return
    saving = cfg.checkpoint
    refused = {
        "--keep-interval-updates": saving.keep_interval_updates > 0,
        "--no-last-checkpoints": saving.no_last_checkpoints,
        # The newest would still be unfinished when the oldest is deleted.
        "--write-checkpoints-asynchronously": saving.write_checkpoints_asynchronously,
    }
    for flag in filter(refused.get, refused):
        yield f"{flag} cannot be used with --moe-keep-checkpoints: drop one"


def keep_last(count: int, trainer: Any, batches: Any) -> None:
    """Give the save that fairseq has just finished its number, and only then delete older ones.

    One of a later step is from before a rollback, and is left alone.

    Args:
        count: How many steps keep their checkpoint.
        trainer: The one that was saved.
        batches: Its `EpochBatchIterator`.
    """
    saving, step, suffix = (
        trainer.cfg.checkpoint,
        trainer.get_num_updates(),
        trainer.checkpoint_suffix,
    )
    folder, every = Path(saving.save_dir), saving.save_interval_updates
    files = checkpoint_utils.PathManager  # its copy is atomic
    if batches.end_of_epoch() or every <= 0 or step % every:
        last, own = (
            folder / f"checkpoint_{x}{suffix}.pt" for x in ("last", f"{batches.epoch}_{step}")
        )
        files.copy(str(last), str(own), overwrite=True)
    pattern = rf"checkpoint_\d+_(\d+){suffix}\.pt"
    saved = checkpoint_utils.checkpoint_paths(str(folder), pattern, keep_match=True)
    kept = sorted({at for _, at in saved if at <= step})[-count:]
    for path in (path for path, at in saved if at < kept[0]):
        try:
            files.rm(path)
        except OSError as error:  # no reason to lose the run
            logger.warning("moe-layers: an older checkpoint was not deleted: %s", error)
