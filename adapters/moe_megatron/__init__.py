"""The Megatron plugin: `pretrain_gpt.py --spec moe_megatron layer_spec`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_megatron.model.spec import layer_spec

__all__ = ["layer_spec"]


def __getattr__(name: str) -> Any:
    # Loaded late, so that `python -m moe_megatron` can patch Megatron before importing it.
    if name != "layer_spec":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moe_megatron.model.spec import layer_spec

    globals()[name] = layer_spec  # Megatron looks in vars(module)
    return layer_spec
