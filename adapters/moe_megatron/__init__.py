"""The Megatron plugin: `pretrain_gpt.py --spec moe_megatron layer_spec`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_megatron.model.spec import layer_spec, with_our_layers

__all__ = ["layer_spec", "with_our_layers"]


def __getattr__(name: str) -> Any:
    # Loaded late, so that `python -m moe_megatron` can patch Megatron before importing it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moe_megatron.model import spec
    from moe_megatron.training.step_end import stock_globals

    if stock := stock_globals():  # the model's constructor may crash before it builds our layer
        from moe_megatron.check.refusals import refuse_or_announce

        refuse_or_announce(stock.get_args())
    globals()[name] = getattr(spec, name)  # Megatron looks in vars(module)
    return globals()[name]
