"""fairseq's own transformer layers, with an MoE in place of the feed-forward."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from moe_fairseq.model import own_layers, reports
from moe_fairseq.model.reports import RouterReport
from moe_layers import Init, MoE
from moe_layers.convert.formats.fairseq import SHADOWS
from moe_layers.options import ConfigError

# fairseq calls `fc1` with the activations alone, so the rest of a call travels beside them.
_call: ContextVar[tuple[Any, Tensor | None, list[Any]]] = ContextVar("moe_call")
_PADDING_MASKS = ("self_attn_padding_mask", "encoder_padding_mask")  # a decoder layer has both


def activation_dropout_of(layer: Any) -> Any:
    """The dropout between the two linear layers of `layer`. wav2vec has its own name for it."""
    return getattr(layer, "activation_dropout_module", None) or layer.dropout2


class _RunMoE(nn.Module):
    """Stands in for `fc1`. It holds nothing, so the MoE's keys stay under `moe_layer`."""

    def forward(self, x: Tensor) -> Tensor:
        layer, padding, report = _call.get()
        moe, dropout = layer.moe_layer, activation_dropout_of(layer)
        moe.experts.training = moe.training or getattr(dropout, "apply_during_inference", False)
        # A user's model may recompute more than the layer, with the hook inside.
        out = own_layers.with_awaited_loss(moe, moe(x.transpose(0, 1), padding))
        report.extend(RouterReport.of(moe, out))
        hidden: Tensor = out.hidden.transpose(0, 1)
        return hidden


def _replace_feed_forward(layer: Any, moe: MoE) -> None:
    """The stock forward runs `fc2(dropout(activation(fc1(x))))`; only fc1 will do anything."""
    layer.fc1, layer.moe_layer = _RunMoE(), moe
    layer.activation_fn, layer.fc2 = nn.Identity(), nn.Identity()
    activation_dropout_of(layer).p = 0.0
    for name in layer._parameters.keys() & SHADOWS:  # fairseq's main branch has none
        delattr(layer, name)
    layer.register_forward_hook(_publish_report)
    reports.set_has_publisher(moe)


def _run(layer: Any, stock_forward: Callable[[], Any], padding: Tensor | None) -> tuple[Any, ...]:
    """The stock layer's outputs, followed by the `RouterReport`."""
    report: list[Any] = []
    token = _call.set((layer, padding, report))
    try:
        outputs = stock_forward()
    finally:
        _call.reset(token)
    if len(report) != len(RouterReport._fields):
        raise ConfigError(_not_plain(layer))
    return *(outputs if isinstance(outputs, tuple) else (outputs,)), *report


def _not_plain(layer: Any) -> str:
    return (
        f"{type(layer).__name__} does not run fc2(dropout(activation_fn(fc1(x)))) once, so an MoE "
        "cannot take the place of that: put moe_layers.MoE into it by hand"
    )


def _publish_report(layer: Any, _: Any, outputs: tuple[Any, ...]) -> Any:
    """A hook, so it runs outside activation checkpointing, where the losses have a gradient."""
    count = len(RouterReport._fields)
    reports.publish(layer.moe_layer, RouterReport(*outputs[-count:]))
    return outputs[0] if len(outputs) == count + 1 else outputs[:-count]


class MoEEncoderLayer(TransformerEncoderLayerBase):
    """The stock encoder layer with `moe` as its feed-forward."""

    def __init__(self, cfg: Any, moe: MoE, return_fc: bool = False) -> None:
        super().__init__(cfg, return_fc)
        _replace_feed_forward(self, moe)

    # The stock method fills the shadows from fc1 and fc2.
    _load_from_state_dict = nn.Module._load_from_state_dict

    def forward(
        self, x: Tensor, encoder_padding_mask: Tensor | None, attn_mask: Tensor | None = None
    ) -> tuple[Any, ...]:
        """As the stock layer: `x` is [time, batch, width], and the padding mask [batch, time].

        Returns:
            The stock outputs, followed by a `RouterReport`'s fields, which a hook takes off.
        """
        stock = super().forward
        return _run(self, lambda: stock(x, encoder_padding_mask, attn_mask), encoder_padding_mask)


class MoEDecoderLayer(TransformerDecoderLayerBase):
    """The stock decoder layer with `moe` as its feed-forward."""

    def __init__(self, cfg: Any, moe: MoE, no_encoder_attn: bool = False) -> None:
        super().__init__(cfg, no_encoder_attn)
        _replace_feed_forward(self, moe)

    def forward(
        self, *arguments: Any, self_attn_padding_mask: Tensor | None = None, **options: Any
    ) -> tuple[Any, ...]:
        """As the stock layer: `x` is [time, batch, width], and the padding mask [batch, time].

        Returns:
            The stock outputs, followed by a `RouterReport`'s fields, which a hook takes off.
        """
        stock, padding = super().forward, self_attn_padding_mask
        return _run(
            self, lambda: stock(*arguments, self_attn_padding_mask=padding, **options), padding
        )


class _PassOn(nn.Module):
    """Stands in for `fc1`'s successor `fc2`, and checks that nothing ran between the two."""

    expected: ContextVar[Tensor | None] = ContextVar("moe_output", default=None)

    @staticmethod
    def note(_: Any, __: Any, output: Tensor) -> None:
        _PassOn.expected.set(output)

    def forward(self, x: Tensor) -> Tensor:
        is_same = x is self.expected.get()
        self.expected.set(None)
        if not is_same:
            raise ConfigError(_not_plain(_call.get()[0]))
        return x


@functools.cache
def _with_moe(dense: Any) -> type:
    """The subclass of a layer's class that passes the padding in, and the report out."""
    name, position = _padding_argument(dense)

    def forward(self: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        padding = arguments[position] if position < len(arguments) else options.get(name)
        mask = None if padding is None else padding.bool()
        return _run(self, lambda: dense.forward(self, *arguments, **options), mask)

    members: dict[str, Any] = {"forward": forward, "__module__": __name__}
    if dense._load_from_state_dict is TransformerEncoderLayerBase._load_from_state_dict:
        members["_load_from_state_dict"] = nn.Module._load_from_state_dict  # as MoEEncoderLayer
    return type(f"MoE{dense.__name__}", (dense,), members)


def _padding_argument(dense: type) -> tuple[str, int]:
    """Its name and position. A subclass may pass on `*args` without naming it."""
    for base in dense.__mro__:
        if forward := vars(base).get("forward"):
            names = [*inspect.signature(forward).parameters][1:]
            for name in _PADDING_MASKS:
                if name in names:
                    return name, names.index(name)
    raise AssertionError("each of fairseq's layers names its padding mask")


def add_moe(layer: Any, moe: MoE) -> None:
    """Make `moe` the feed-forward of `layer`, one of fairseq's or a subclass. All else is kept."""
    recomputed = vars(layer).pop("precheckpoint_forward", None)
    wrapper = vars(layer).pop("forward") if recomputed else None
    layer.__class__ = _with_moe(layer.__class__)
    _replace_feed_forward(layer, moe)
    layer.fc1.register_forward_hook(_PassOn.note)
    layer.fc2 = _PassOn()
    if wrapper:
        _, offloads = wrapper.args
        checkpoint_wrapper(layer, offload_to_cpu=offloads)


def init_like(layer: Any) -> Init:
    """Experts with the spread of `layer`'s feed-forward, however its model has drawn that."""

    def like(weight: Tensor) -> Callable[[Tensor], Any]:
        # Rounded, as a sum's last bits may differ between ranks.
        std = 1.0 if weight.is_meta else float(f"{weight.detach().std():.2g}")
        return functools.partial(nn.init.normal_, std=std)

    return Init(w_in=like(layer.fc1.weight), w_out=like(layer.fc2.weight))
