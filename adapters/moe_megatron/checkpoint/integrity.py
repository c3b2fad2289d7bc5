"""A distributed checkpoint's checksums, and the cause of a save that fails."""

import contextlib
import errno
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.checkpoint.files import checksums
from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.convert.finding import explaining_damage
from moe_layers.convert.formats import megatron

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORT_WRITE = "unexpected pos"  # all that `torch.save` says when a write fails
_PROBE_BYTES = 1 << 20


class DiskFullError(OSError):
    """There is no room for a checkpoint."""


def verify(folder: Path) -> None:
    """Compare the checksums in `folder`. Every rank must call it, and reads its share.

    Raises:
        DamagedError: On every rank. It names the newest checkpoint that is whole.
    """

    def damage() -> str | None:
        try:
            checksums.verify(folder, dist.get_rank(), dist.get_world_size())
        except DamagedError as error:
            return str(error)
        return None

    def with_remedy(text: str) -> str:
        try:
            with explaining_damage(megatron.MegatronFormat(), folder, checksums=True):
                raise DamagedError(text)
        except DamagedError as error:
            return str(error)

    if found := next(filter(None, on_every_rank(damage)), None):
        raise DamagedError(on_every_rank(lambda: "" if dist.get_rank() else with_remedy(found))[0])


def _why_no_room(error: BaseException, folder: Path) -> str | None:
    """The error number is often lost on the way from a writer, so a write of our own asks again."""
    text = f"{error} {error.__context__}"
    for number in _NO_ROOM:
        if os.strerror(number) in text:
            return os.strerror(number)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    try:
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as failure:
        if failure.errno in _NO_ROOM:
            return failure.strerror
    return "a write was cut short" if _SHORT_WRITE in text else None


@contextlib.contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    """Turn a failure in this context into a `DiskFullError`, if there is no room in `folder`."""
    try:
        yield
    except DiskFullError:
        raise
    except (OSError, RuntimeError, CheckpointException) as error:
        why = functools.partial(_why_no_room, error, folder)
        # All ranks raise this one, but only some are told its cause.
        causes = on_every_rank(why) if isinstance(error, CheckpointException) else [why()]
        if (cause := next(filter(None, causes), None)) is None:
            raise
        raise DiskFullError(
            f"the disk is full: {folder} cannot be written ({cause}). Earlier checkpoints are "
            "intact: free some space or raise the quota, and run the same command again"
        ) from None


def save_with_checksums(save: Callable[[], Any], folder: Path) -> Any:
    """Run Megatron's save, and add the checksums that it lacks. Every rank must call it.

    Args:
        save: Writes the checkpoint, or returns Megatron's request for an asynchronous save.
        folder: Where it writes.

    Returns:
        What `save` returns.
    """

    def on_rank_0(action: Callable[[], None]) -> None:
        on_every_rank(lambda: None if dist.get_rank() or not folder.is_dir() else action())

    @explaining_full_disk(folder)
    def record() -> None:
        on_rank_0(lambda: checksums.record(folder))

    with explaining_full_disk(folder):
        on_rank_0(lambda: (folder / checksums.RECORD).unlink(missing_ok=True))
        request = save()
    if request is None:
        record()
    else:
        steps = request.finalize_fns
        steps[:] = [*(explaining_full_disk(folder)(step) for step in steps), record]
    return request
