"""The format: a folder of `save_pretrained`."""

import functools
import json
from pathlib import Path

from moe_layers.checkpoint.files import safetensors, torch_save
from moe_layers.checkpoint.weights import TensorPool, Weights
from moe_layers.convert.formats import megatron
from moe_layers.convert.formats.transformers import config as configs
from moe_layers.convert.formats.transformers import files, tensors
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
        kind = configs.kind_of(config)
        parts = files.weight_files(path, config)
        found = tensors.under_usual_keys(files.read_tensors(parts))
        if config.get("tie_word_embeddings") and not tensors.tie_embeddings(found):
            config["tie_word_embeddings"] = False
        settings, moe = configs.to_megatron(config)
        pickles = [part for part in parts if files.is_pickle(part)]
        return Weights(
            megatron.HOST,
            tensors.to_megatron(TensorPool(found, path), settings, configs.FAMILIES[kind], moe),
            settings | {megatron.SOURCE_CONFIG: config, megatron.SOURCE_FILES: files.packed(path)},
            format=f"transformers {kind}",
            verify=functools.partial(torch_save.verify, *pickles) if pickles else None,
        )

    def write(self, weights: Weights, path: Path) -> None:
        settings = configs.complete_settings(weights)
        dtype = TensorPool(weights.tensors, "the checkpoint").take(megatron.EMBEDDING).dtype
        config = configs.from_megatron(settings, dtype)
        family = configs.FAMILIES[config["model_type"]]
        theirs = tensors.from_megatron(weights.tensors, settings, family)
        path.mkdir()
        safetensors.write(path / files.WEIGHTS, theirs, {})
        (path / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        files.unpack(settings.get(megatron.SOURCE_FILES, {}), path)
