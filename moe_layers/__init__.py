"""A fused Mixture-of-Experts layer for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moe_layers.config import Capacity, Losses, MoEConfig, Routing

if TYPE_CHECKING:
    from moe_layers.experts.init import Init
    from moe_layers.layer import MoE, MoEOutput

__all__ = ["Capacity", "Init", "Losses", "MoE", "MoEConfig", "MoEOutput", "Routing"]

# These need torch. Loading them on first use lets a recipe be checked without it.
_HOMES = {
    "Init": "moe_layers.experts.init",
    "MoE": "moe_layers.layer",
    "MoEOutput": "moe_layers.layer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
