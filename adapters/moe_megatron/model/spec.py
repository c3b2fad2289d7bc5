"""`layer_spec`: whatever Megatron would have built, with our modules in two of its slots.

`--spec` is looked up before any config exists, and by scripts for several kinds of model. So
`layer_spec` only stands in. The real spec is made when a model's constructor gets it, and flags
such as `--moe-layer-freq` and `--qk-layernorm` keep their meaning.
"""

import copy
import importlib
import pkgutil
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt import experimental_attention_variant_module_specs as experimental
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.heterogeneous import heterogeneous_layer_specs
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer

from moe_layers.options import ConfigError
from moe_megatron.checkpoint import resuming
from moe_megatron.compat import hooks, workarounds
from moe_megatron.config import notices
from moe_megatron.config.attention.layers import indexed_layers
from moe_megatron.config.attention.refusals import refuse_for_attention
from moe_megatron.config.fields import refuse_what_cannot_be_honoured
from moe_megatron.config.options import FLAGS, PluginOptions
from moe_megatron.config.refusals import refuse_options_without_a_place
from moe_megatron.config.translate import expert_counts
from moe_megatron.model import swap
from moe_megatron.training import optimizers, sharding
from moe_megatron.training.step_end import StepEnd


def uses_te(config: Any) -> bool:
    """Whether Transformer Engine builds the layers of `config`."""
    return bool(config.transformer_impl == "transformer_engine" and transformer_engine.HAVE_TE)


def stock_specs(config: Any) -> list[Any]:
    """The `ModuleSpec` that Megatron would use for each layer of `config` without `--spec`."""
    specs: list[Any] = gpt_layer_specs.get_gpt_decoder_layer_specs(
        config, uses_te(config), normalization=config.normalization, qk_l2_norm=config.qk_l2_norm
    )
    return specs


def stock_block(config: Any, vp_stage: int | None = None, pp_rank: int | None = None) -> Any:
    """The spec of one pipeline stage of a `GPTModel`, as the stock script makes it."""
    stage = {"vp_stage": vp_stage, "pp_rank": pp_rank}
    if config.experimental_attention_variant:
        return experimental.get_transformer_block_with_experimental_attention_variant_spec(
            config, **stage
        )
    if config.heterogeneous_block_specs and not config.num_moe_experts:
        build = heterogeneous_layer_specs.get_gpt_heterogeneous_layer_spec
        return build(config, uses_te(config), **stage)
    return gpt_layer_specs.get_gpt_decoder_block_spec(
        config, uses_te(config), config.normalization, config.qk_l2_norm, **stage
    )


def _stock_stack(config: Any) -> Any:
    """The default spec of a `HybridModel`, which 0.16 calls `MambaModel`."""
    if not transformer_engine.HAVE_TE:
        raise ConfigError(
            "Megatron's hybrid stack needs Transformer Engine: install it, or name a stack of "
            f"local layers with {FLAGS['base_spec']}"
        )
    specs = importlib.import_module(hooks.HYBRID_SPECS)
    stack = specs.mamba_stack_spec
    norms = getattr(config, "rmsnorm_impl", None)
    return specs.with_norm_backend(stack, norms) if norms else stack


def _base_spec(config: Any) -> Any:
    """The user's own spec, or None."""
    if not (name := PluginOptions.of(config).base_spec):
        return None
    flag = f"{FLAGS['base_spec']} {name}"
    try:
        spec = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{flag} cannot be imported ({error}): write MODULE:NAME") from error
    if not (layers := swap.layers_in(spec)):
        raise ConfigError(
            f"{flag} is not a spec with transformer layers: name a ModuleSpec. In a function "
            "that makes a spec, return moe_megatron.with_our_layers(spec), and give it to --spec"
        )
    if config.num_moe_experts and not any(swap.is_moe(one.submodules.mlp) for one in layers):
        raise ConfigError(f"{flag} has no MoE layer: give it one, or leave --num-experts out")
    return None if _stands_in(spec) else spec


def _prepare(config: Any) -> None:
    """Before Megatron builds anything, or crashes on an option."""
    refuse_options_without_a_place(config)
    if PluginOptions.of(config).attention:
        refuse_for_attention(config)
    if indexed_layers(config) or config.num_moe_experts:  # whichever layers this stage has
        hooks.step_end(StepEnd)
        StepEnd.is_on_every_stage = True
    if counts := expert_counts(config):
        refuse_what_cannot_be_honoured(config)
        notices.announce(config)
        if len(set(counts.values())) > 1:  # then the layers cannot be stacked in a checkpoint
            config.hetereogenous_dist_checkpoint = True


class LayerWithFusedMoE(swap.WithOurSlots, TransformerLayer):
    """For a block that is given `layer_spec` directly. Its submodules come from the config."""

    def __init__(
        self,
        config: Any,
        submodules: Any = None,
        layer_number: int = 1,
        pg_collection: Any = None,
        vp_stage: int | None = None,
        **options: Any,
    ) -> None:
        _prepare(config)
        if PluginOptions.of(config).base_spec or config.experimental_attention_variant:
            raise ConfigError(
                "layer_spec builds such layers only for a GPTModel or a HybridModel: give this "
                "model moe_megatron.with_our_layers(spec)"
            )
        options |= {"layer_number": layer_number, "pg_collection": pg_collection}
        options["vp_stage"] = vp_stage
        index = min(swap.layer_index(config, **options), config.num_layers - 1)
        super().__init__(config, stock_specs(config)[index].submodules, **options)


def _stands_in(spec: Any) -> bool:
    return isinstance(spec, ModuleSpec) and spec.module is LayerWithFusedMoE


def with_our_layers(spec: Any) -> Any:
    """Swap our MoE layer and attention into a spec of your own.

    Args:
        spec: The `ModuleSpec` of a layer, a block or a hybrid stack, or a block's submodules.

    Returns:
        A copy. Its layers that had Megatron's MoE layer get ours.
    """
    return swap.swap(spec)


def block_for(
    spec: Any, config: Any, vp_stage: int | None = None, pp_rank: int | None = None
) -> Any:
    """What a `GPTModel` that is given `spec` builds on one pipeline stage."""
    if swap.is_swapped(spec):
        _prepare(config)
    if not _stands_in(spec):
        return spec
    return swap.swap(_base_spec(config) or stock_block(config, vp_stage, pp_rank))


def _for_gpt(arguments: dict[str, Any]) -> None:
    spec, groups = arguments["transformer_layer_spec"], arguments.get("pg_collection")
    if swap.is_swapped(spec):
        stage = (arguments.get("vp_stage"), groups.pp.rank() if groups else None)
        arguments["transformer_layer_spec"] = block_for(spec, arguments["config"], *stage)
        # Scripts before 0.21 make this one without looking at --spec.
        arguments["mtp_block_spec"] = swap.swap(arguments.get("mtp_block_spec"))


def _for_hybrid(arguments: dict[str, Any]) -> None:
    name = "mamba_stack_spec" if "mamba_stack_spec" in arguments else "hybrid_stack_spec"
    spec, config = arguments.get(name), arguments["config"]
    if not swap.is_swapped(spec):
        return
    refuse_options_without_a_place(config, hybrid=True)
    _prepare(config)
    if _stands_in(spec):
        arguments[name] = swap.swap(_base_spec(config) or _stock_stack(config))


def last_layer(block: Any, config: Any) -> Any:
    """The spec that multi-token prediction copies on the stage with `block`, for Megatron."""
    if swap.layers_in(block):
        return TransformerBlockSubmodules(layer_specs=swap.layers_in(block)[-1:])
    # On a stage of its own it always has experts, if the model has.
    plain = copy.copy(config)
    plain.moe_layer_freq, plain.experimental_attention_variant = 1, None
    return TransformerBlockSubmodules(layer_specs=stock_specs(plain)[-1:])


def _for_prediction(arguments: dict[str, Any]) -> None:
    spec, config = arguments["spec"], arguments["config"]
    if swap.is_swapped(spec):
        block = block_for(spec, config, arguments.get("vp_stage"), arguments.get("pp_rank"))
        arguments["spec"] = swap.swap(last_layer(block, config))


resuming.install()
optimizers.install()
sharding.install()
workarounds.classes_without_transformer_engine()
workarounds.recompute_without_transformer_engine()
hooks.model_specs(_for_gpt, _for_hybrid, _for_prediction)
# The submodules here are only for hosts that look into a spec before they build it.
layer_spec = ModuleSpec(
    module=LayerWithFusedMoE, submodules=gpt_layer_specs.get_gpt_layer_local_spec().submodules
)
