"""Which attention layout each layer has, by our flags and Megatron's, and what is refused."""

from typing import Any

from megatron.core.transformer.utils import is_layer_window_attention

from moe_layers import layouts
from moe_layers.options import ConfigError
from moe_megatron.config.options import PluginOptions

# Fields that the attention cannot honour, with the one value that each may have besides None.
REFUSED = {
    "cache_mla_latents": False,
    "experimental_attention_variant": None,
    "qk_clip": False,
    "log_max_attention_logit": False,
    "flash_decode": False,
    "fp8_dot_product_attention": False,
    "fp8_multi_head_attention": False,
    "cuda_graph_impl": "none",
    "mtp_num_layers": None,
    "hybrid_context_parallel": False,
    "dynamic_context_parallel": False,
    "attention_cp_layout": "zigzag",
}
_REFUSED_WITH_AN_INDEXER = {"multi_latent_attention": False, "fused_single_qkv_rope": False}


def _has_window(config: Any, index: int) -> bool:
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
    return not (settings.mode == "window" and config.window_size) or _has_window(config, index)


def layout_of(config: Any, index: int) -> layouts.Layout:
    """A layer to which Megatron's flags give a window has that, whatever the others have."""
    settings = PluginOptions.of(config).attention
    own: layouts.Layout = settings.layout(index, causal=True)
    if not _has_window(config, index):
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
        {at for at in settings.layers_of(config.num_layers) if not _has_window(config, at)}
    )


def refuse_for_attention(config: Any) -> None:
    """Raise a `ConfigError` for a field of `config` that sparse attention cannot honour."""
    settings, has_indexer = PluginOptions.of(config).attention, bool(indexed_layers(config))
    for name, allowed in (REFUSED | (_REFUSED_WITH_AN_INDEXER if has_indexer else {})).items():
        if (value := getattr(config, name, None)) not in (None, allowed):
            what = "--sparse-attention" if name in REFUSED else "--sparse-attention-scorer indexer"
            raise ConfigError(f"{name}={value!r} cannot be used with {what}: use {allowed!r}")
    if has_indexer and config.fp16 and config.virtual_pipeline_model_parallel_size:
        raise ConfigError(  # only the first chunk's config is given the loss scale
            "fp16=True cannot be used with an indexer on virtual pipeline stages: use --bf16"
        )
    tensor = config.tensor_model_parallel_size
    if settings and settings.mode == "topk" and config.num_query_groups % tensor:
        raise ConfigError(
            f"tensor_model_parallel_size={tensor} cannot be used with --sparse-attention topk, "
            f"which chooses for whole groups of heads: use a divisor of {config.num_query_groups}"
        )
    if settings and config.window_size:
        _refuse_other_windows(config, settings)


def _refuse_other_windows(config: Any, settings: Any) -> None:
    given, (before, after) = f"window_size={config.window_size!r}", config.window_size
    windowed = [_has_window(config, at) for at in settings.layers_of(config.num_layers)]
    if after != 0:
        raise ConfigError(f"{given} looks ahead, and --sparse-attention is causal: use {before},0")
    if settings.mode != "window" and all(windowed):
        raise ConfigError(
            f"{given} gives every layer a window, so --sparse-attention {settings.mode} would have "
            "no effect: use --sparse-attention window, or add --window-attn-skip-freq"
        )
    if settings.mode == "window" and not any(windowed):
        raise ConfigError(f"{given} gives no sparse layer a window: drop it, or --sparse-attention")
    if settings.size not in (None, before + 1):
        raise ConfigError(
            f"{given} is a window of {before + 1} tokens, and --sparse-attention-size says "
            f"{settings.size}: drop one"
        )
