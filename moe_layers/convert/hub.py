"""Models that are given by their name on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from moe_layers.convert.formats.transformers import families, files
from moe_layers.options import ConfigError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
# The first kind that a model has. Many have both.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Tell `OWNER/MODEL` from a path.

    Args:
        name: as the user gave it.

    Returns:
        False for a `Path`, and if `OWNER` is a folder here: a mistyped path is not looked up.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.endswith(_FILE_ENDINGS):
        return False
    return not Path(name).parent.exists()


def local_copy(name: str | os.PathLike[str], weights: bool = True) -> str | os.PathLike[str]:
    """Download a model into Hugging Face's cache, unless it is there already.

    Args:
        name: `OWNER/MODEL`, or any path.
        weights: False fetches only the config and the tokenizer.

    Returns:
        The model's folder, or the path as it was given.
    """
    if not is_hub_name(name):
        return name
    folder = _download(str(name), [files.CONFIG, *(f"{one}*" for one in files.FOR_SERVING)])
    if not (folder / files.CONFIG).exists():
        raise ConfigError(f"{name} has no {files.CONFIG}: name a model of transformers")
    families.kind_of(files.read_json(folder / files.CONFIG))  # before gigabytes are fetched
    for pattern in _WEIGHTS if weights else ():
        folder = _download(str(name), [files.CONFIG, "adapter_config.json", pattern])
        if files.holds_model(folder):
            break
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # its HTTP library has kinds of its own
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name} does not exist here, and the Hugging Face Hub does not give it ({reason}): "
            "check the name. For a gated model, run `hf auth login`"
        ) from None
