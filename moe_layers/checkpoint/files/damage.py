"""Errors that name a checkpoint's damaged file, and the newest checkpoint that is whole."""

from collections.abc import Callable, Iterable
from pathlib import Path

from moe_layers.options import ConfigError


class DamagedError(ConfigError):
    """A file of a checkpoint is missing, truncated or corrupt."""


def require_size(path: Path, needed: int = 0) -> int:
    """Check that a file is there and long enough.

    Args:
        path: the file.
        needed: the fewest bytes that it may have.

    Returns:
        Its size in bytes.

    Raises:
        DamagedError: it is missing or shorter.
    """
    if not path.is_file():
        raise DamagedError(f"{path} is missing")
    if (size := path.stat().st_size) < needed:
        raise DamagedError(f"{path} is truncated: it has {size} of {needed} bytes")
    return size


def with_remedy(
    error: DamagedError,
    others: Iterable[Path],
    check: Callable[[Path], object],
    how_to_resume: Callable[[Path], str],
) -> DamagedError:
    """Name the checkpoint to go back to. Going back unasked would hide the loss.

    Args:
        error: what is wrong with one checkpoint.
        others: the run's other checkpoints, newest first.
        check: raises if a checkpoint is not whole.
        how_to_resume: says what the user must do to resume from a given checkpoint.

    Returns:
        The error to raise in place of `error`.
    """
    for other in others:
        try:
            check(other)
        except (ConfigError, KeyError):
            continue
        return DamagedError(
            f"{error}. The newest whole checkpoint is {other}: to resume from it, "
            + how_to_resume(other)
        )
    return DamagedError(f"{error}, and no checkpoint beside it is whole")
