"""Cause and remedy of a damaged checkpoint and of a full disk, which torch's errors hide."""

import contextlib
import errno
import pickle
from collections.abc import Iterator
from pathlib import Path

from moe_layers.checkpoint.files import torch_save
from moe_layers.convert.finding import explaining_damage
from moe_layers.convert.formats.fairseq import FairseqFormat

_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "the file is larger than the file system or `ulimit -f` allows",
}


def refuse_damaged(path: Path) -> None:
    """Compare a checkpoint's checksums, which `torch.load` does not do.

    Args:
        path: The checkpoint. One that is not a local file is left to fairseq.

    Raises:
        DamagedError: It is truncated or corrupt. The message names the newest whole one.
    """
    if path.is_file() and not _is_older_than_zip(path):
        with explaining_damage(FairseqFormat(), path, checksums=True):
            torch_save.verify(path)
            torch_save.read(path)


def _is_older_than_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


@contextlib.contextmanager
def explaining_full_disk(folder: str) -> Iterator[None]:
    """Turn a write that finds no room into an `OSError` that says so.

    Args:
        folder: Where the checkpoint is written within the context.
    """
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        # torch.save reports "unexpected pos" while it handles the true error.
        while cause and getattr(cause, "errno", None) not in _NO_ROOM:
            cause = cause.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(
            cause.errno,
            f"cannot save in {folder}: {_NO_ROOM[cause.errno]}. The checkpoints that are there are "
            "whole: make room, or move them to another --save-dir, and run the command again",
        ) from None
