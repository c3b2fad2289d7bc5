"""A state dict that `torch.save` wrote."""

import functools
from pathlib import Path

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, TensorPool, Weights
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError


class StateDictFormat(Format):
    """Any file that no other format has recognised. Its tensors keep their keys."""

    name = "state dict"

    def locate(self, path: Path) -> Path | None:
        return path if path.is_file() else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        if not (tensors := torch_save.state_dict_in(torch_save.read(path))):
            raise ConfigError(f"{path} holds no state dict: give a checkpoint of a model")
        return Weights(
            PLAIN_PYTORCH,
            TensorPool(tensors, path).rest(),
            format="PyTorch state dict",
            verify=functools.partial(torch_save.verify, path),
        )
