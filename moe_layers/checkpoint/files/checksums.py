"""Checksums of a host's checkpoint: one `torch.save` file, or a distributed checkpoint's folder.

`torch.save` stores a CRC-32 with each tensor, but `torch.load` never compares it. So tensors need
no record of ours, a save reads nothing back, and any checkpoint can be verified, whoever wrote it.
Only a folder's index, which says where each tensor lies, has no checksum until `record` adds one.
"""

import json
import zlib
from pathlib import Path

from moe_layers.checkpoint.files import distcp, torch_save
from moe_layers.checkpoint.files.atomic import replacing
from moe_layers.checkpoint.files.damage import DamagedError, require_size

RECORD = "checksums.json"
_INDEX_FILES = (".metadata", "metadata.json")


def crc32_of(path: Path) -> int:
    """Compute a file's checksum, in bounded memory.

    Args:
        path: the file.

    Returns:
        Its CRC-32.
    """
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def record(folder: Path) -> None:
    """Store the checksums of a distributed checkpoint's index. One rank calls it, after the save.

    Args:
        folder: the finished checkpoint. Before it is written over, delete its `RECORD`.
    """
    found = {name: crc32_of(folder / name) for name in _INDEX_FILES}
    with replacing(folder / RECORD) as draft:
        draft.write_text(json.dumps(found))


def _verify_index(folder: Path) -> None:
    if not (path := folder / RECORD).exists():
        return
    try:
        recorded = json.loads(path.read_bytes())
        expected = {folder / name: recorded[name] for name in _INDEX_FILES}
    except (KeyError, TypeError, ValueError):
        raise DamagedError(f"{path} is truncated or corrupt") from None
    for file, checksum in expected.items():
        require_size(file)
        if crc32_of(file) != checksum:
            raise DamagedError(f"{file} is corrupt: its checksum is not the one in {RECORD}")


def verify(path: Path, rank: int = 0, ranks: int = 1) -> None:
    """Read a checkpoint, and compare its checksums.

    Args:
        path: a `torch.save` file, or a distributed checkpoint's folder, with or without a `RECORD`.
        rank: which share of the reading this caller does.
        ranks: how many callers share it. Each finds only the damage in its share, so ranks call
            this through `collectives.on_every_rank`.

    Raises:
        DamagedError: a file is missing, truncated or corrupt.
    """
    archives: list[torch_save.Archive | Path] = [path]
    if path.is_dir():
        _verify_index(path)
        archives = [*path.glob("common.pt"), *distcp.read(path).archives]
    torch_save.verify(*archives[rank::ranks])
