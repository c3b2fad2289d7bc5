"""The fields of Megatron's config that the sparse attention cannot honour."""

from typing import Any

from moe_layers.options import ConfigError
from moe_megatron.config.attention.layers import has_window, indexed_layers
from moe_megatron.config.options import PluginOptions

# Each with the one value that it may have besides None.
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
    windowed = [has_window(config, at) for at in settings.layers_of(config.num_layers)]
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
