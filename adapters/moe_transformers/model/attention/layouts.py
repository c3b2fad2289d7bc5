"""Gives a model's layers our attention layouts, as one key of its config describes them."""

from typing import Any

from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from moe_layers.attention.settings import OPTIONS, AttentionSettings
from moe_layers.options import ConfigError, suggest
from moe_transformers.model.attention import indexing
from moe_transformers.model.attention.loading import LayerAttention, layers_with_layouts
from moe_transformers.training import indexer_losses

IMPLEMENTATION, CONFIG_KEY = "moe_layers", "moe_layers_attention"


def set_attention_layout(model: Any, mode: str, **options: Any) -> None:
    """Give the decoder's layers one of our attention layouts, in place.

    It goes into the config, so `save_pretrained` and `from_pretrained` keep it. Call it before
    wrapping the model or building its optimizer. Indexers start from the layers' own weights.

    Args:
        model: A decoder of transformers.
        mode: `window`, `topk`, or a mode of the fixed blocks.
        options: The recipes' keys under `attention`, such as `block`, `scorer` and `layers`.

    Raises:
        ConfigError: An option is not allowed, or the model cannot have the layout.
    """
    if not isinstance(model, PreTrainedModel):
        raise ConfigError(
            f"a {type(model).__name__} is no model of transformers: set the layout before wrapping"
        )
    if any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise ConfigError("the model is sharded already: set the layout before sharding it")
    if layers_with_layouts(model):
        raise ConfigError("the model has an attention layout already: load it anew to set another")
    values = {name: one for name, one in {"mode": mode, **options}.items() if one is not None}
    config = model.config.get_text_config()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    decoder = [part for part in parts if part.config is config][-1]
    _build(decoder, _settings_of(values))
    model.set_attn_implementation(IMPLEMENTATION)
    setattr(config, CONFIG_KEY, values)
    for part in parts:
        _finish(part)


def build_from_config(model: Any) -> None:
    """The end of every model's constructor, from the innermost model outwards."""
    values = getattr(model.config, CONFIG_KEY, None)
    if values is not None and not layers_with_layouts(model):
        _require_our_attention(model)
        _build(model, _settings_of(values))
    _finish(model)


def _settings_of(values: Any) -> Any:
    if not isinstance(values, dict) or "mode" not in values:
        raise ConfigError(f"{CONFIG_KEY}={values!r} is not allowed: use a dict with a mode")
    for name in values.keys() - OPTIONS.keys():
        raise ConfigError(f"the attention has no option {name}: {suggest(name, OPTIONS)}")
    return AttentionSettings(
        **{name: tuple(one) if isinstance(one, list) else one for name, one in values.items()}
    )


def _require_our_attention(module: Any, *_: Any) -> None:
    if (used := module.config._attn_implementation) != IMPLEMENTATION:
        raise ConfigError(
            f"the model has an attention layout ({CONFIG_KEY} in its config), which "
            f"attn_implementation={used!r} would ignore: use {IMPLEMENTATION!r}"
        )


def _chosen_modules(decoder: Any, settings: Any) -> list[Any]:
    config, name = decoder.config, type(decoder).__name__
    modules = [
        module
        for module in decoder.modules()
        if isinstance(getattr(module, "layer_idx", None), int)
        and getattr(module, "is_causal", False)
        and "ALL_ATTENTION_FUNCTIONS" in indexing.forward_of(module).__code__.co_names
    ]
    if not modules or config.is_encoder_decoder:
        raise ConfigError(
            f"{name} cannot have an attention layout: use a decoder-only model whose attention "
            "goes through AttentionInterface"
        )
    for size in ("tp_size", "pp_size"):
        if (getattr(getattr(config, "distributed_config", None), size, None) or 1) > 1:
            raise ConfigError(f"an attention layout cannot be used with {size}: use FSDP2 or DDP")
    kinds = getattr(config, "layer_types", None)
    numbers = {module.layer_idx for module in modules}
    if kinds:
        free = {number for number in numbers if kinds[number] in ("full_attention", "attention")}
    else:
        free = set() if getattr(config, "sliding_window", None) else numbers
    wanted = numbers if settings.layers is None else {*settings.layers_of(max(numbers) + 1)}
    if wanted - free:
        remedy = f"use layers={sorted(free)}" if free else "load it with sliding_window=None"
        raise ConfigError(
            f"the layers {sorted(wanted - free)} of {name} have no full attention for a layout "
            f"to replace: {remedy}"
        )
    return [module for module in modules if module.layer_idx in wanted]


def _build(decoder: Any, settings: Any) -> None:
    """Whatever can be refused is refused before the model changes."""
    modules, indexed = _chosen_modules(decoder, settings), settings.scorer == "indexer"
    longest = settings.max_seq_length or getattr(decoder.config, "max_position_embeddings", None)
    if longest is None:
        raise ConfigError("the config has no max_position_embeddings: give max_seq_length")
    for module in modules if indexed else ():
        indexing.check_indexable(module)
    for module in modules:
        weight = next(module.parameters())
        module.sparse = LayerAttention(
            settings.layout(module.layer_idx, causal=True), module.config.num_attention_heads,
            longest, causal=True, backend=settings.backend,
            device="cpu" if weight.is_meta else weight.device,
        ).train(module.training)  # fmt: skip
        module.sparse.is_set = not weight.is_meta
        module.register_forward_pre_hook(_require_our_attention)
        if indexed:
            module.indexer = indexing.build_indexer(module, settings).train(module.training)
            module.indexer_losses = indexer_losses.LayerLosses(settings.loss_weight / len(modules))
            module.register_forward_pre_hook(indexing.add_index, with_kwargs=True)
            if not weight.is_meta:
                indexing.start_indexer(module)
    if indexed:
        indexer_losses.follow_passes(decoder)


def _finish(model: Any) -> None:
    if layers_with_layouts(model):
        # Saved in config.json, where transformers alone refuses the name and so cannot run dense.
        model.config.attn_implementation = IMPLEMENTATION
        indexer_losses.follow_loss(model)
