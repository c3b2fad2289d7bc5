"""The layouts of `SparseAttention`: which blocks of keys each block of queries sees."""

from moe_layers.attention.deepspeed import from_deepspeed
from moe_layers.attention.patterns import (
    BigBird,
    Custom,
    Dense,
    Fixed,
    Layout,
    Longformer,
    SlidingWindow,
    TopK,
    Variable,
    Window,
)

__all__ = [
    "BigBird",
    "Custom",
    "Dense",
    "Fixed",
    "Layout",
    "Longformer",
    "SlidingWindow",
    "TopK",
    "Variable",
    "Window",
    "from_deepspeed",
]
