"""A state dict that `torch.save` wrote."""

import functools
import warnings
from pathlib import Path

from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.weights import PLAIN_PYTORCH, TensorPool, Weights, listed
from moe_layers.convert.options import Options
from moe_layers.convert.protocol import Format
from moe_layers.options import ConfigError


class StateDictFormat(Format):
    """Any file that no other format has recognised. Its tensors keep their keys."""

    name = "state dict"

    def locate(self, path: Path) -> Path | None:
        return path if path.is_file() else None

    def read(self, path: Path, options: Options | None = None) -> Weights:
        tensors = torch_save.state_dict_in(content := torch_save.read(path))
        if not tensors:
            raise ConfigError(f"{path} holds no state dict: give a checkpoint of a model")
        if others := torch_save.left_out(content, tensors):
            warnings.warn(
                f"moe-layers: left out of {path}, as no tensor of its model: {listed(others)}",
                stacklevel=1,
            )
        return Weights(
            PLAIN_PYTORCH,
            TensorPool(tensors, path).rest(),
            format="PyTorch state dict",
            verify=functools.partial(torch_save.verify, path),
        )


class StateDictTarget(StateDictFormat):
    """What the average of plain PyTorch models becomes under a name such as `mean.pt`."""

    def write(self, weights: Weights, path: Path) -> None:
        torch_save.write(path, weights.tensors)
