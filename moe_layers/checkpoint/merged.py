"""One safetensors file with a model's whole weights, and its host's settings as metadata."""

import json
from pathlib import Path

from moe_layers.checkpoint.files import safetensors
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, Weights
from moe_layers.stamp import FORMAT_VERSION, refuse_newer

SUFFIX = ".safetensors"
_METADATA_KEY = "moe_layers"


def is_checkpoint(path: Path) -> bool:
    """Recognise a safetensors file by its name.

    Args:
        path: any path.

    Returns:
        Whether it is one.
    """
    return path.suffix == SUFFIX and path.is_file()


def read_weights(path: Path) -> Weights:
    """Open a safetensors file. One from elsewhere counts as a plain PyTorch state dict.

    Args:
        path: the file.

    Returns:
        Its weights.
    """
    tensors, metadata = safetensors.read(path)
    if _METADATA_KEY not in metadata:
        return Weights(PLAIN_PYTORCH, tensors, format="safetensors")
    facts = json.loads(metadata[_METADATA_KEY])
    refuse_newer(facts["format"], str(path))
    name = f"moe-layers safetensors, format {facts['format']}"
    return Weights(facts["host"], tensors, facts["settings"], facts["step"], name)


def write_weights(weights: Weights, path: Path) -> None:
    """Write a model of any host.

    Args:
        weights: the model.
        path: the file.
    """
    facts = {
        "format": FORMAT_VERSION,
        "host": weights.host,
        "step": weights.step,
        "settings": weights.settings,
    }
    safetensors.write(path, weights.tensors, {_METADATA_KEY: json.dumps(facts)})
