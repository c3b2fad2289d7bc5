"""Our sparse attention in place of fairseq's self-attention."""

from moe_fairseq.model.attention.sparse import SparseSelfAttention, make_sparse

__all__ = ["SparseSelfAttention", "make_sparse"]
