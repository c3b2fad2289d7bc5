"""Our modules for the `core_attention` slot, and the swap that puts them there."""

from moe_megatron.config.attention.refusals import REFUSED, refuse_for_attention
from moe_megatron.model.attention.dense import DenseCoreAttention
from moe_megatron.model.attention.sparse import SparseCoreAttention, SparseSelfAttention
from moe_megatron.model.attention.spec import attention_spec

__all__ = [
    "REFUSED",
    "DenseCoreAttention",
    "SparseCoreAttention",
    "SparseSelfAttention",
    "attention_spec",
    "refuse_for_attention",
]
