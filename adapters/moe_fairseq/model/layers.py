"""fairseq's own transformer layers, with an MoE in place of the feed-forward."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from moe_fairseq.model import reports
from moe_fairseq.model.reports import RouterReport
from moe_layers import MoE
from moe_layers.convert.formats.fairseq import SHADOWS

# fairseq calls `fc1` with the activations alone, so the rest of a call travels beside them.
_call: ContextVar[tuple[Any, Tensor | None, list[Any]]] = ContextVar("moe_call")


class _RunMoE(nn.Module):
    """Stands in for `fc1`. It holds nothing, so the MoE's keys stay under `moe_layer`."""

    def forward(self, x: Tensor) -> Tensor:
        layer, padding, report = _call.get()
        moe, retains_dropout = (
            layer.moe_layer,
            layer.activation_dropout_module.apply_during_inference,
        )
        moe.experts.training = moe.training or retains_dropout
        out = moe(x.transpose(0, 1), padding)
        report.extend(RouterReport.of(moe, out))
        hidden: Tensor = out.hidden.transpose(0, 1)
        return hidden


def _replace_feed_forward(layer: Any, moe: MoE) -> None:
    """The stock forward runs `fc2(dropout(activation(fc1(x))))`; only fc1 will do anything."""
    layer.fc1, layer.moe_layer = _RunMoE(), moe
    layer.activation_fn, layer.fc2 = nn.Identity(), nn.Identity()
    layer.activation_dropout_module.p = 0.0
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
    return *(outputs if isinstance(outputs, tuple) else (outputs,)), *report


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
        for name in self._parameters.keys() & SHADOWS:  # fairseq's main branch has none
            delattr(self, name)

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
