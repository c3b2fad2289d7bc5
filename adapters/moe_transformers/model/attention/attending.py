"""`attn_implementation="moe_layers"`: one call of a layer's attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers import SparseAttention, layouts
from moe_layers.options import ConfigError
from moe_transformers.model.attention.indexing import INDEX_KEYWORD
from moe_transformers.model.attention.loading import LayerAttention
from moe_transformers.model.attention.masks import KeyMask
from moe_transformers.training.indexer_losses import PASS_KEYWORD

_LONGEST = 2**24  # a window of this size is dense attention, and needs no grid
_REFUSED = {
    "indices": "the model's own choice of keys",
    "block_indices": "the model's own choice of blocks",
    "sinks": "a sink for each token",
    "output_attentions": "the attention's weights",
}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeyMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """As `AttentionInterface` calls it: heads before tokens in, and tokens before heads out."""
    for name, meaning in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise ConfigError(
                f"attn_implementation='moe_layers' does not support {name} ({meaning}) in "
                f"{type(module).__name__}: use 'eager'"
            )
    mask, bias = _mask_and_bias(module, query, key, attention_mask, options)
    key, value = key[:, :, : mask.keys], value[:, :, : mask.keys]
    sparse, softcap = getattr(module, "sparse", None), options.get("softcap")
    if isinstance(sparse, LayerAttention):
        if not mask.causal or mask.window is not None:
            raise ConfigError(
                f"layer {module.layer_idx} has {sparse.pattern}, so its mask must be causal, with "
                "no window or pattern of its own: pass a 2D attention_mask, or position_ids"
            )
        sparse.dropout, sparse.scale, sparse.softcap = dropout, scaling, softcap
        documents = mask.layout_documents
    else:
        sparse = _own_window(mask.window, mask.causal, query.shape[1], dropout, scaling, softcap)
        documents = mask.documents
    padding = None if mask.padding is None else mask.padding.to(query.device)
    if not mask.causal and query.shape[2] > mask.keys:
        key, value, padding, bias = _with_more_keys(query.shape[2], key, value, padding, bias)
    indexed = options.get(INDEX_KEYWORD)
    out = sparse(
        query, key, value, padding, bias=bias, sink_logits=options.get("s_aux"),
        document_ids=None if documents is None else documents.to(query.device),
        index=None if indexed is None else indexed.index,
    )  # fmt: skip
    if indexed is not None:
        out = module.indexer_losses.attach(out, options.get(PASS_KEYWORD))
    return out.transpose(1, 2).contiguous(), None


@torch.compiler.disable
@functools.lru_cache(256)
def _own_window(
    size: int | None, causal: bool, heads: int, dropout: float, scale: float | None,
    softcap: float | None,
) -> SparseAttention:  # fmt: skip
    """For a layer without a layout of ours. It has no state, so it is no part of the model."""
    direction = "unidirectional" if causal else "bidirectional"
    layout = layouts.Window(size=min(size or _LONGEST, _LONGEST), attention=direction)
    return SparseAttention(
        layout, heads, _LONGEST, dropout=dropout, scale=scale, softcap=softcap, device="cpu"
    )


def _mask_and_bias(
    module: Any, query: Tensor, key: Tensor, given: KeyMask | Tensor | None, options: dict[str, Any]
) -> tuple[KeyMask, Tensor | None]:
    bias, keys = options.get("position_bias"), key.shape[2]
    if isinstance(given, Tensor):
        if given.dim() != 4:
            raise ConfigError(
                f"attn_implementation='moe_layers' cannot read the {given.dim()}D mask that "
                f"{type(module).__name__} is given: use 'sdpa' or 'eager'"
            )
        if given.dtype == torch.bool:
            given = torch.zeros_like(given, dtype=query.dtype).masked_fill_(~given, -torch.inf)
        given, bias = KeyMask(keys, causal=False), given if bias is None else given + bias
    elif given is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        given = KeyMask(keys, bool(causal), options.get("sliding_window") if causal else None)
    if given.documents is None and (bounds := options.get("cu_seq_lens_q")) is not None:
        if query.shape[2] != keys:
            raise ConfigError(
                "attn_implementation='moe_layers' cannot use cu_seq_lens_q with cached keys, as "
                "in continuous batching: use generate(), or 'sdpa'"
            )
        tokens = torch.arange(len(query) * keys, device=bounds.device).view(-1, keys)
        documents = torch.bucketize(tokens, bounds, right=True)
        given = KeyMask(keys, given.causal, given.window, given.padding, documents)
    return given, None if bias is None else bias[..., : given.keys]


def _with_more_keys(
    queries: int, key: Tensor, value: Tensor, padding: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Cross-attention may have fewer keys than queries, and the kernels may not."""
    extra = queries - key.shape[2]
    if padding is None:
        padding = key.new_zeros(len(key), key.shape[2], dtype=torch.bool)
    return (
        F.pad(key, (0, 0, 0, extra)), F.pad(value, (0, 0, 0, extra)),
        F.pad(padding, (0, extra), value=True), None if bias is None else F.pad(bias, (0, extra)),
    )  # fmt: skip
