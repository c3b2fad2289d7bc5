"""Our own two formats: the folder that `save_checkpoint` writes, and one merged file."""

import functools
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from moe_layers.checkpoint.files import raw, safetensors
from moe_layers.checkpoint.files.raw import DamagedError
from moe_layers.checkpoint.lazy import Lazy, assembled
from moe_layers.checkpoint.weights import Weights
from moe_layers.stamp import FORMAT_VERSION, refuse_newer

MANIFEST = "manifest.json"
MODEL, OPTIMIZER, RANDOM, STATE = "model/", "optimizer/", "random/", "state"
_METADATA_KEY = "moe_layers"


def folder_of(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def folders_in(root: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name[5:]))


class Folder(NamedTuple):
    manifest: dict[str, Any]
    tensors: dict[str, Lazy]

    def under(self, prefix: str) -> dict[str, Lazy]:
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }


def open_folder(folder: Path) -> Folder:
    raw.require_size(path := folder / MANIFEST, 1)
    try:
        manifest = json.loads(path.read_text())
        version = int(manifest["format"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is truncated or corrupt ({error})") from None
    refuse_newer(version, str(folder))
    try:
        files = {}
        for name, facts in manifest["files"].items():
            raw.require_size(folder / name, facts["bytes"])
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


def read_folder(folder: Path) -> Weights:
    opened = open_folder(folder)
    manifest = opened.manifest
    return Weights(
        "pytorch",
        opened.under(MODEL),
        step=manifest["step"],
        format=f"moe-layers folder, format {manifest['format']}",
        layout=manifest["layout"],
        optimizer_bytes=sum(tensor.nbytes for tensor in opened.under(OPTIMIZER).values()),
        verify=functools.partial(verify, folder, manifest["files"]),
    )


def verify(folder: Path, files: dict[str, Any]) -> None:
    for name, facts in files.items():
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 24):
                checksum = zlib.crc32(block, checksum)
        if checksum != facts["crc32"]:
            raise DamagedError(f"{folder / name} is corrupt: its checksum is wrong")


def read_merged(path: Path) -> Weights:
    """A safetensors file from elsewhere counts as a plain PyTorch state dict."""
    tensors, metadata = safetensors.read(path)
    if _METADATA_KEY not in metadata:
        return Weights("pytorch", tensors, format="safetensors")
    facts = json.loads(metadata[_METADATA_KEY])
    refuse_newer(facts["format"], str(path))
    name = f"moe-layers safetensors, format {facts['format']}"
    return Weights(facts["host"], tensors, facts["settings"], facts["step"], name)


def write_merged(weights: Weights, path: Path) -> None:
    facts = {
        "format": FORMAT_VERSION,
        "host": weights.host,
        "step": weights.step,
        "settings": weights.settings,
    }
    safetensors.write(path, weights.tensors, {_METADATA_KEY: json.dumps(facts)})
