"""Which attention layout each layer has, by our flags and Megatron's."""

from typing import Any

from megatron.core.transformer.utils import is_layer_window_attention

from moe_layers import layouts
from moe_megatron.config.options import PluginOptions


def has_window(config: Any, index: int) -> bool:
    """By `--window-size` and `--window-attn-skip-freq`. A size of -1 has no bound."""
    window = config.window_size
    return bool(
        is_layer_window_attention(window, config.window_attn_skip_freq, index + 1)
        and window[0] >= 0
    )


def is_sparse(config: Any, index: int) -> bool:
    """Whether layer `index`, from 0, has our attention."""
    settings = PluginOptions.of(config).attention
    if not settings or index not in settings.layers_of(config.num_layers):
        return False
    return not (settings.mode == "window" and config.window_size) or has_window(config, index)


def layout_of(config: Any, index: int) -> layouts.Layout:
    """A layer to which Megatron's flags give a window has that, whatever the others have."""
    settings = PluginOptions.of(config).attention
    own: layouts.Layout = settings.layout(index, causal=True)
    if not has_window(config, index):
        return own
    size = config.window_size[0] + 1
    if not isinstance(own, layouts.Window):
        return layouts.Window(size=size)
    return layouts.Window(size=size, first_tokens=own.first_tokens, block=own.block)


def indexed_layers(config: Any) -> list[int]:
    """Those with an indexer, in the whole model."""
    settings = PluginOptions.of(config).attention
    if not settings or settings.scorer != "indexer":
        return []
    return sorted(
        {at for at in settings.layers_of(config.num_layers) if not has_window(config, at)}
    )
