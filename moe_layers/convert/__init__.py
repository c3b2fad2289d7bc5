"""Convert, inspect and upcycle checkpoints. These names are all that a new format needs."""

from moe_layers.checkpoint.files.damage import DamagedError
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.protocol import Format
from moe_layers.convert.registry import register_format

__all__ = ["DamagedError", "Format", "LazyTensor", "Weights", "register_format"]
