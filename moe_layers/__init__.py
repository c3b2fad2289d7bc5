"""A fused Mixture-of-Experts layer and a sparse attention for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moe_layers import layouts
from moe_layers.config import (
    GLU,
    Capacity,
    Exchange,
    Latent,
    Losses,
    MoEConfig,
    Noise,
    Routing,
    Shared,
)
from moe_layers.options import BackendError, ConfigError

if TYPE_CHECKING:
    from moe_layers import functional
    from moe_layers.attention.module import AttentionOutput, SparseAttention
    from moe_layers.attention.selection.indexer import Index, Indexer
    from moe_layers.checkpoint.loading import load_checkpoint
    from moe_layers.checkpoint.saving import save_checkpoint
    from moe_layers.convert.converting import (
        average_checkpoints,
        convert_checkpoint,
        upcycle_checkpoint,
    )
    from moe_layers.convert.inspecting import inspect_checkpoint
    from moe_layers.convert.transforms.upcycling import upcycle
    from moe_layers.experts.init import Init
    from moe_layers.layer import MoE, MoEOutput
    from moe_layers.parallel.groups import Groups
    from moe_layers.training.balance import update_balance
    from moe_layers.training.fsdp import fully_shard
    from moe_layers.training.gradients import clip_grad_norm_, sync_gradients
    from moe_layers.training.indexers import advance_indexers

__all__ = [
    "GLU",
    "AttentionOutput",
    "BackendError",
    "Capacity",
    "ConfigError",
    "Exchange",
    "Groups",
    "Index",
    "Indexer",
    "Init",
    "Latent",
    "Losses",
    "MoE",
    "MoEConfig",
    "MoEOutput",
    "Noise",
    "Routing",
    "Shared",
    "SparseAttention",
    "advance_indexers",
    "average_checkpoints",
    "clip_grad_norm_",
    "convert_checkpoint",
    "fully_shard",
    "functional",
    "inspect_checkpoint",
    "layouts",
    "load_checkpoint",
    "save_checkpoint",
    "sync_gradients",
    "upcycle",
    "upcycle_checkpoint",
    "update_balance",
]

# These need torch. Loading them on first use lets a recipe be checked without it.
_HOMES = {
    "SparseAttention": "moe_layers.attention.module",
    "AttentionOutput": "moe_layers.attention.module",
    "Index": "moe_layers.attention.selection.indexer",
    "Indexer": "moe_layers.attention.selection.indexer",
    "advance_indexers": "moe_layers.training.indexers",
    "Groups": "moe_layers.parallel.groups",
    "clip_grad_norm_": "moe_layers.training.gradients",
    "sync_gradients": "moe_layers.training.gradients",
    "fully_shard": "moe_layers.training.fsdp",
    "update_balance": "moe_layers.training.balance",
    "save_checkpoint": "moe_layers.checkpoint.saving",
    "load_checkpoint": "moe_layers.checkpoint.loading",
    "average_checkpoints": "moe_layers.convert.converting",
    "convert_checkpoint": "moe_layers.convert.converting",
    "upcycle_checkpoint": "moe_layers.convert.converting",
    "inspect_checkpoint": "moe_layers.convert.inspecting",
    "upcycle": "moe_layers.convert.transforms.upcycling",
    "Init": "moe_layers.experts.init",
    "MoE": "moe_layers.layer",
    "MoEOutput": "moe_layers.layer",
}


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module("moe_layers.functional")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
