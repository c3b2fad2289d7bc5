"""Which module goes into a layer's `core_attention` slot."""

import copy
import importlib.util
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec

from moe_layers.options import ConfigError
from moe_megatron.config.attention.refusals import refuse_for_attention
from moe_megatron.model.attention.dense import (
    DenseCoreAttention,
    needs_all_scores,
    refuse_for_dense_attention,
)
from moe_megatron.model.attention.latent import LatentSelfAttention
from moe_megatron.model.attention.sparse import SPARSE_TWINS, SparseCoreAttention


def _keeps_local_attention(config: Any) -> bool:
    """Whether Megatron's own module is asked for or needed, and can run."""
    if config.multi_latent_attention or config.context_parallel_size > 1:
        return False
    return config.attention_backend.name in ("unfused", "local") or bool(needs_all_scores(config))


def _refuse_a_fused_query_norm(config: Any) -> None:
    """Newer versions normalise uncompressed queries too, within a layer that only TE has."""
    is_asked = config.multi_latent_attention and config.qk_layernorm
    if (
        is_asked
        and not config.q_lora_rank
        and importlib.util.find_spec("megatron.core.transformer.mla_qk_norm_config")
    ):
        raise ConfigError(
            "in this Megatron, --qk-layernorm without --q-lora-rank needs Transformer Engine: "
            "install it, add --q-lora-rank (model.q_lora_rank), or drop --qk-layernorm"
        )


def refuse_for_local_attention(config: Any) -> None:
    """Raise a `ConfigError` for what `config` asks of a layer without Transformer Engine."""
    if not _keeps_local_attention(config):
        refuse_for_dense_attention(config)
        _refuse_a_fused_query_norm(config)


def attention_spec(stock: ModuleSpec, config: Any, sparse: bool) -> ModuleSpec:
    """A layer's `self_attention` spec with our slots swapped in. `stock` is not changed.

    Args:
        stock: What Megatron would build. Without `sparse`, only its local `DotProductAttention`
            is replaced: Transformer Engine's, and mixers such as Gated DeltaNet, stay.
        config: Megatron's config.
        sparse: Whether this layer has sparse attention.
    """
    core = getattr(getattr(stock, "submodules", None), "core_attention", None)
    if core is None:
        return stock
    spec = copy.copy(stock)
    spec.submodules = copy.copy(stock.submodules)
    if not sparse and (core is not DotProductAttention or _keeps_local_attention(config)):
        return spec
    if (
        stock.module is MLASelfAttention
        and stock.submodules.linear_kv_down_proj is ColumnParallelLinear
        and config.tensor_model_parallel_size > 1
    ):
        spec.module = LatentSelfAttention
    if not sparse:
        refuse_for_local_attention(config)
        spec.submodules.core_attention = DenseCoreAttention
        return spec
    refuse_for_attention(config)
    if core is DotProductAttention:
        _refuse_a_fused_query_norm(config)
    if spec.module not in (*SPARSE_TWINS, *SPARSE_TWINS.values()):
        raise ConfigError(
            f"--sparse-attention replaces Megatron's SelfAttention, but this layer has "
            f"{getattr(stock.module, '__name__', stock.module)}: leave the layer out of "
            "--sparse-attention-layers"
        )
    spec.module = SPARSE_TWINS.get(spec.module, spec.module)
    spec.submodules.core_attention = SparseCoreAttention
    return spec
