"""The folder that `save_checkpoint` writes: a safetensors file per rank, and a manifest."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from moe_layers.checkpoint.files import safetensors
from moe_layers.checkpoint.files.checksums import crc32_of
from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.checkpoint.lazy import LazyTensor, assembled
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, Weights
from moe_layers.stamp import refuse_newer

MANIFEST = "manifest.json"
MODEL, OPTIMIZER, RANDOM, STATE = "model/", "optimizer/", "random/", "state"


def folder_of(root: Path, step: int) -> Path:
    """Name a checkpoint.

    Args:
        root: the folder of a run's checkpoints.
        step: the training step.

    Returns:
        `root/step-NNNNNNNN`.
    """
    return root / f"step-{step:08d}"


def folders_in(root: Path) -> list[Path]:
    """List a run's checkpoints.

    Args:
        root: the folder that holds them; it need not exist.

    Returns:
        Their folders, newest first.
    """
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name[5:]))


def file_of(rank: int) -> str:
    """Name a rank's file.

    Args:
        rank: its global rank.

    Returns:
        The file's name.
    """
    return f"rank-{rank:05d}.safetensors"


def is_checkpoint(folder: Path) -> bool:
    """Recognise a checkpoint, damaged or not.

    Args:
        folder: any path.

    Returns:
        Whether `save_checkpoint` wrote it.
    """
    return (folder / MANIFEST).exists() or (folder / file_of(0)).exists()


def how_to_resume(damaged: Path) -> str:
    """Say how to resume from an earlier checkpoint.

    Args:
        damaged: the latest checkpoint.

    Returns:
        The remedy, for an error message.
    """
    return f"move {damaged.name} away"


class Folder(NamedTuple):
    """An open checkpoint: its manifest, and its whole tensors by key."""

    manifest: dict[str, Any]
    tensors: dict[str, LazyTensor]

    def under(self, prefix: str) -> dict[str, LazyTensor]:
        """Select a part of the checkpoint.

        Args:
            prefix: such as `MODEL` or `OPTIMIZER`.

        Returns:
            Its tensors, by their keys without the prefix.
        """
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }


def open_folder(folder: Path) -> Folder:
    """Open a checkpoint, and check its files' sizes.

    Args:
        folder: a `step-NNNNNNNN` folder.

    Returns:
        The manifest and the tensors.

    Raises:
        DamagedError: a file is missing or truncated.
    """
    require_size(path := folder / MANIFEST, 1)
    try:
        manifest = json.loads(path.read_text())
        version = int(manifest["format"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is truncated or corrupt ({error})") from None
    refuse_newer(version, str(folder))
    try:
        files = {}
        for name, facts in manifest["files"].items():
            require_size(folder / name, facts["bytes"])
            files[name] = safetensors.read(folder / name)[0]
        tensors = {
            name: assembled(
                entry["shape"], [(at, files[file][key]) for file, key, at in entry["pieces"]]
            )
            for name, entry in manifest["tensors"].items()
        }
    except (KeyError, TypeError) as error:
        raise DamagedError(f"{path} does not match the files beside it ({error})") from None
    return Folder(manifest, tensors)


def read_weights(folder: Path) -> Weights:
    """Open a checkpoint for its model alone.

    Args:
        folder: a `step-NNNNNNNN` folder.

    Returns:
        The model's whole weights.
    """
    opened = open_folder(folder)
    manifest = opened.manifest
    return Weights(
        PLAIN_PYTORCH,
        opened.under(MODEL),
        step=manifest["step"],
        format=f"moe-layers folder, format {manifest['format']}",
        layout=manifest["layout"],
        optimizer_bytes=sum(tensor.nbytes for tensor in opened.under(OPTIMIZER).values()),
        verify=functools.partial(verify, folder, manifest["files"]),
    )


def verify(folder: Path, files: dict[str, Any]) -> None:
    """Compare files with their CRC-32.

    Args:
        folder: the checkpoint.
        files: entries of its manifest's `files`.

    Raises:
        DamagedError: a checksum is wrong.
    """
    for name, facts in files.items():
        if crc32_of(folder / name) != facts["crc32"]:
            raise DamagedError(f"{folder / name} is corrupt: its checksum is wrong")
