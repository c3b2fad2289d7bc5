"""`layer_spec`: Megatron's own transformer layer, with our modules in two of its slots.

`--spec` is looked up before any config exists and serves every layer. So the real spec is made
later, when the config and the layer's number are known, and flags such as `--moe-layer-freq` and
`--qk-layernorm` keep their meaning.
"""

import copy
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    get_transformer_layer_offset,
)

from moe_layers.options import ConfigError
from moe_megatron.checkpoint import resuming
from moe_megatron.config.fields import refuse_what_cannot_be_honoured
from moe_megatron.config.options import FLAGS, PluginOptions
from moe_megatron.config.translate import expert_counts
from moe_megatron.model.attention import (
    SparseCoreAttention,
    SparseSelfAttention,
    refuse_for_attention,
)
from moe_megatron.model.layer import FusedMoELayer
from moe_megatron.training import optimizers, sharding


class _Slot:
    """Builds our layer. Megatron 0.16 reads `module` and `params`; 0.21 calls it."""

    module = FusedMoELayer

    def __init__(self, **params: Any) -> None:
        self.params = params

    def __call__(self, **options: Any) -> FusedMoELayer:
        return FusedMoELayer(**self.params | options)


def stock_specs(config: Any) -> list[Any]:
    """The `ModuleSpec` that Megatron would use for each layer of `config` without `--spec`."""
    use_te = config.transformer_impl == "transformer_engine" and gpt_layer_specs.HAVE_TE
    specs: list[Any] = gpt_layer_specs.get_gpt_decoder_layer_specs(
        config, use_te, normalization=config.normalization, qk_l2_norm=config.qk_l2_norm
    )
    return specs


class LayerWithFusedMoE(TransformerLayer):
    """A `TransformerLayer` that ignores `submodules`, and derives its own from the config."""

    def __init__(
        self,
        config: Any,
        submodules: Any = None,
        layer_number: int = 1,
        pg_collection: Any = None,
        vp_stage: int | None = None,
        **options: Any,
    ) -> None:
        ours = PluginOptions.of(config)
        if counts := expert_counts(config):
            refuse_what_cannot_be_honoured(config)
            if len(set(counts.values())) > 1:  # then the layers cannot be stacked in a checkpoint
                config.hetereogenous_dist_checkpoint = True
        elif ours.moe:
            raise ConfigError(
                f"{FLAGS[min(ours.moe)]} is given, but no layer is an MoE layer: add --num-experts"
            )
        if sparse := ours.attention:
            refuse_for_attention(config)
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        index = layer_number - 1 + get_transformer_layer_offset(config, vp_stage, groups.pp.rank())
        submodules = copy.copy(stock_specs(config)[index].submodules)
        if index in counts:
            submodules.mlp = _Slot(pg_collection=groups, num_experts=counts[index])
        if sparse and index in sparse.layers_of(config.num_layers):
            attention = submodules.self_attention = copy.copy(submodules.self_attention)
            attention.module = SparseSelfAttention
            attention.submodules = copy.copy(attention.submodules)
            attention.submodules.core_attention = SparseCoreAttention
        super().__init__(
            config=config, submodules=submodules, layer_number=layer_number,
            pg_collection=groups, vp_stage=vp_stage, **options,
        )  # fmt: skip

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Megatron retries a failed load leniently, which would leave the experts untrained."""
        saved = [key for key in state_dict if key.startswith(f"{prefix}mlp.")]
        ours = isinstance(self.mlp, FusedMoELayer)
        if saved and ours != any(key.startswith(f"{prefix}mlp.moe.") for key in saved):
            here, there = ("our", "another") if ours else ("another", "our")
            raise ConfigError(
                f"{prefix}mlp is {here} kind of layer here and {there} kind in the checkpoint: "
                "use the --spec and the --moe-layer-freq that it was trained with. "
                "Only a --ckpt-format torch_dist checkpoint can gain or lose --spec"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


resuming.install()
optimizers.install()
sharding.install()
# The submodules here are only for hosts that look into a spec before they build it.
layer_spec = ModuleSpec(
    module=LayerWithFusedMoE, submodules=gpt_layer_specs.get_gpt_layer_local_spec().submodules
)
