"""The files of a `save_pretrained` folder."""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_layers.checkpoint.files import safetensors, torch_save
from moe_layers.checkpoint.files.damage import DamagedError, require_size
from moe_layers.options import ConfigError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
GENERATION = "generation_config.json"
TOKENIZERS = frozenset({"tokenizer.json", "tokenizer.model"})  # either is a whole tokenizer
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_WEIGHT_FILES = (WEIGHTS, WEIGHTS + _INDEX, "pytorch_model.bin", "pytorch_model.bin" + _INDEX)
# What serving a model needs beside its config and its weights.
FOR_SERVING = (
    GENERATION, "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
    "tekken.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates",
)  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    """Read a config or an index, in any encoding that JSON allows, with or without a BOM.

    Args:
        path: the file.

    Returns:
        Its object.
    """
    require_size(path, 1)
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise DamagedError(f"{path} is not valid JSON ({error})") from None


def holds_model(folder: Path) -> bool:
    """Recognise a saved model, whatever else a trainer has left beside it.

    Args:
        folder: any path.

    Returns:
        Whether it has a config and weights.
    """
    return (folder / CONFIG).exists() and any((folder / name).exists() for name in _WEIGHT_FILES)


def weight_files(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    """Find the files that transformers would load.

    Args:
        folder: the model's.
        config: its config, which may name the file.

    Returns:
        The one file, or all shards.
    """
    if (folder / "adapter_config.json").exists():
        raise ConfigError(
            f"{folder} holds a PEFT adapter, which would be left out: merge it into the weights "
            "with merge_and_unload(), or move adapter_config.json away"
        )
    present = (name for name in _WEIGHT_FILES if (folder / name).exists())
    name = config.get("transformers_weights") or next(present, WEIGHTS)
    names = [name]
    if name.endswith(_INDEX):
        if not (parts := read_json(folder / name).get("weight_map")):
            raise DamagedError(f"{folder / name} has no weight_map")
        names = sorted(set(parts.values()))
    return [folder / (one if _is_inside(one) else Path(one).name) for one in names]


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def is_pickle(file: Path) -> bool:
    """Tell the two kinds of weight files apart.

    Args:
        file: one of `weight_files`.

    Returns:
        Whether `torch.save` wrote it.
    """
    return file.suffix != ".safetensors"


def read_tensors(files: list[Path]) -> dict[str, Any]:
    """Open a model's weights.

    Args:
        files: what `weight_files` returned.

    Returns:
        The lazy tensors, under the keys that the files have.
    """
    tensors: dict[str, Any] = {}
    for file in files:
        tensors |= torch_save.read(file) if is_pickle(file) else safetensors.read(file)[0]
    return tensors


def packed(folder: Path) -> dict[str, str]:
    """Pack the tokenizer and the generation config, so that a checkpoint can carry them.

    Args:
        folder: the model's.

    Returns:
        Each file, compressed and in base64, by its path in the folder.
    """
    entries = [folder / name for name in FOR_SERVING]
    files = [file for entry in entries for file in (entry, *sorted(entry.glob("*")))]
    names = {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
    return pack({name: file.read_bytes() for name, file in names.items()})


def pack(contents: Mapping[str, bytes]) -> dict[str, str]:
    """Pack files that lie in no folder.

    Args:
        contents: by their names in a model's folder.

    Returns:
        What `packed` would.
    """
    return {
        name: base64.b64encode(zlib.compress(content)).decode()
        for name, content in contents.items()
    }


def unpack(files: Mapping[str, str], folder: Path) -> None:
    """Write what `packed` returned.

    Args:
        files: its result.
        folder: an existing folder.
    """
    for name, text in files.items():
        if _is_inside(name) and name.partition("/")[0] in FOR_SERVING:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(zlib.decompress(base64.b64decode(text)))
