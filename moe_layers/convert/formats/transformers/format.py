"""The format: a folder of `save_pretrained`."""

import functools
import json
from pathlib import Path

from moe_layers.checkpoint.files import safetensors, torch_save
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import TensorPool, Weights, stamped
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers import config as configs
from moe_layers.convert.formats.transformers import families, files, matching, sparse, tensors
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format


class TransformersFormat(Format):
    """It is read as a Megatron model, and written from one.

    The model's settings keep the config and the tokenizer, so that they come back after training.
    """

    name = "transformers"
    host = megatron.HOST
    folder_entries = (files.CONFIG, files.WEIGHTS)
    optional_entries = files.FOR_SERVING

    def locate(self, path: Path) -> Path | None:
        return path if (path / files.CONFIG).exists() else None

    def is_whole_folder(self, folder: Path) -> bool:
        return files.holds_model(folder)

    def read(self, path: Path, options: Options | None = None) -> Weights:
        config = files.read_json(path / files.CONFIG)
        kind = families.kind_of(config)
        parts = files.weight_files(path, config)
        found = tensors.under_usual_keys(files.read_tensors(parts))
        if config.get("tie_word_embeddings") and not tensors.tie_embeddings(found):
            config["tie_word_embeddings"] = False
        settings, _ = configs.to_megatron(config)
        pickles = [part for part in parts if files.is_pickle(part)]
        return Weights(
            megatron.HOST,
            tensors.to_megatron(TensorPool(found, path), config),
            settings | {megatron.SOURCE_CONFIG: config, megatron.SOURCE_FILES: files.packed(path)},
            format=f"transformers {kind}",
            verify=functools.partial(torch_save.verify, *pickles) if pickles else None,
        )

    def write(self, weights: Weights, path: Path) -> None:
        settings, moe = matching.complete_settings(weights)
        dtype = TensorPool(weights.tensors, "the checkpoint").take(megatron.EMBEDDING).dtype
        config = matching.from_megatron(settings, moe, dtype) | sparse.config_of(weights)
        theirs = tensors.from_megatron(weights.tensors, config)
        path.mkdir()
        safetensors.write(path / files.WEIGHTS, theirs, {})
        files.unpack(settings.get(megatron.SOURCE_FILES, {}), path)
        if megatron.SOURCE_CONFIG not in settings and (path / files.GENERATION).exists():
            generation = files.read_json(path / files.GENERATION)
            config |= {key: generation[key] for key in families.TOKEN_IDS if key in generation}
        (path / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def outline(folder: Path) -> Weights:
    """Describe a model whose weights need not be here.

    Args:
        folder: it has the model's `config.json`.

    Returns:
        Its settings, and of its tensors the stamps alone.
    """
    config = files.read_json(folder / files.CONFIG)
    settings, moe = configs.to_megatron(config)
    stamps: dict[str, LazyTensor] = {}
    for layer in range(settings["num_layers"]):
        if moe and configs.is_moe(settings, layer):
            stamps |= stamped(f"{megatron.LAYERS}{layer}.mlp.", moe)
    origin = {megatron.SOURCE_CONFIG: config, megatron.SOURCE_FILES: files.packed(folder)}
    return Weights(megatron.HOST, stamps, settings | origin)
