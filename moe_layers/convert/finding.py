"""Which checkpoint a path stands for, and which one to go back to if it is damaged."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_layers.checkpoint.files.damage import DamagedError, with_remedy
from moe_layers.convert.protocol import Format
from moe_layers.convert.registry import added_formats, formats
from moe_layers.options import ConfigError


class Found(NamedTuple):
    """A checkpoint: `format.read(path, options)` opens it."""

    format: Format
    path: Path


def latest_in(folder: Path) -> Found | None:
    """Find a run's latest checkpoint, in any format.

    Args:
        folder: a folder of checkpoints, or a recipe's `out`.

    Returns:
        The checkpoint, which may be missing or damaged. None if the folder holds no run.
    """
    if not folder.is_dir():
        return None
    if found := latest_in(folder / "checkpoints"):
        return found
    for format in formats().values():
        if path := format.latest_in(folder):
            return Found(format, path)
    return None


def find(name: str | os.PathLike[str]) -> Found:
    """Recognise a checkpoint.

    Args:
        name: a checkpoint, or a folder of several, which stands for its latest.

    Returns:
        Its format and its path.

    Raises:
        ConfigError: it does not exist, is damaged, or is of no known format.
    """
    given = Path(name).expanduser()
    claimed = [format for format in formats().values() if format.is_whole_folder(given)]
    latest = None if claimed else latest_in(given)
    path = latest.path if latest else given
    for format in (*added_formats(), *claimed, *formats().values()):
        with explaining_damage(format, path):
            if located := format.locate(path):
                return Found(format, located)
    if latest and not path.exists():
        with explaining_damage(*latest):
            raise DamagedError(f"{path} is missing, though it is named as the latest")
    if not path.exists():
        raise ConfigError(f"{name} does not exist: give a run's `out`, or a checkpoint")
    raise ConfigError(
        f"{path} holds no checkpoint that is known: see docs/converting.md. Megatron's must be "
        "torch_dist, and Tutel's is given by its files' name, with {rank} in it"
    )


@contextlib.contextmanager
def explaining_damage(format: Format, path: Path, checksums: bool = False) -> Iterator[None]:
    """Add the remedy to a `DamagedError`: the newest checkpoint that is whole, if there is one.

    Args:
        format: that of the checkpoint which is read in this context.
        path: the checkpoint.
        checksums: whether another one counts as whole only after every byte of it was compared.
    """

    def check(other: Path) -> None:
        verify = format.read(other, None).verify
        if checksums and verify:
            verify()

    try:
        yield
    except DamagedError as error:
        if (series := format.series(path)) is None:
            raise DamagedError(f"{error}: restore it from a copy") from None
        others = (other for other in series if other != path)
        remedy = functools.partial(format.how_to_resume, path)
        raise with_remedy(error, others, check, remedy) from None
