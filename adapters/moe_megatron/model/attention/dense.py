"""Dense attention in the `core_attention` slot, for where Transformer Engine's is not there."""

import contextlib
import copy
import warnings
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor

from moe_layers.attention.dense import Documents, Spans, dense_attention
from moe_layers.kernels.exporting import exporting
from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import zigzag
from moe_megatron.model.attention import context, masks
from moe_megatron.training.step_end import stock_globals

# Only Transformer Engine's kernels report the largest score.
_NEED_TRANSFORMER_ENGINE = ("qk_clip", "log_max_attention_logit")


def needs_all_scores(config: Any) -> str | None:
    """The field of `config`, if any, that only Megatron's unfused attention honours."""
    if getattr(config, "attn_logit_softcapping", None) is not None:
        return "attn_logit_softcapping"
    return "window_size" if config.window_size and config.window_size[1] != 0 else None


def refuse_for_dense_attention(config: Any) -> None:
    """Raise a `ConfigError` for a field of `config` that `DenseCoreAttention` cannot honour."""
    names = [name for name in _NEED_TRANSFORMER_ENGINE if getattr(config, name, False)]
    if name := needs_all_scores(config):
        names.append(name)
    layout = getattr(config, "attention_cp_layout", "zigzag")
    if config.context_parallel_size > 1 and layout != "zigzag":
        names.append("attention_cp_layout")
    if names:
        given = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
        raise ConfigError(
            f"{given} needs Transformer Engine's attention in this model: drop "
            f"--{names[0].replace('_', '-')}, or use --transformer-impl transformer_engine"
        )


class DenseCoreAttention(DotProductAttention):
    """Megatron's `DotProductAttention` on torch's fused `scaled_dot_product_attention`.

    It has the same parameters and checkpoint keys, and also takes packed documents, latent
    attention's narrow values, and context parallelism.
    """

    def __init__(
        self,
        config: Any,
        *arguments: Any,
        k_channels: int | None = None,
        v_channels: int | None = None,  # the tensors tell
        **options: Any,
    ) -> None:
        refuse_for_dense_attention(config)
        whole = copy.copy(config)
        whole.context_parallel_size = 1  # Megatron's constructor refuses any other
        whole.kv_channels = k_channels or config.kv_channels
        super().__init__(whole, *arguments, **options)
        self.config = config
        softmax = self.scale_mask_softmax
        # Layer scaling divides the scores and multiplies them back, to keep fp16 in range.
        self._scale = self.softmax_scale * (softmax.scale or 1)
        before = softmax.window_size[0] if softmax.window_size else -1
        self._window = before + 1 if before >= 0 else None
        self._causal = "causal" in self.attn_mask_type.name or bool(softmax.window_size)
        stock = stock_globals()
        self._resets_mask = bool(stock and getattr(stock.get_args(), "reset_attention_mask", None))

    def _context_group(self, packed: Any) -> Any:
        """None without context parallelism. A packed batch may bring a group of its own."""
        if (size := getattr(packed, "local_cp_size", None)) is not None:
            return packed.cp_group if size > 1 else None
        if self.config.context_parallel_size == 1:
            return None
        return (
            getattr(self.pg_collection, "cp", None) or parallel_state.get_context_parallel_group()
        )

    def _packed_bounds(self, packed: Any, length: int) -> list[int]:
        """Padding ends a document, so causal attention can treat it as a part of that."""
        queries, keys = (
            masks.bounds_of(plain if padded is None else padded, self)
            for plain, padded in (
                (packed.cu_seqlens_q, packed.cu_seqlens_q_padded),
                (packed.cu_seqlens_kv, packed.cu_seqlens_kv_padded),
            )
        )
        if not self._causal or queries != keys:
            raise ConfigError(
                "without Transformer Engine, packed sequences need causal self-attention, with "
                "equal cu_seqlens for queries and keys: pass a mask instead"
            )
        if keys != sorted(keys) or keys[0] != 0 or keys[-1] > length:
            raise ConfigError(f"cu_seqlens must rise from 0 to at most {length}, but is {keys}")
        return sorted({*keys, length})

    def _read_mask(self, hidden: Tensor | None, spans: Spans, queries: int) -> dict[str, Any]:
        """The arguments of `dense_attention` that say what each query sees."""
        if hidden is None:
            if self._resets_mask and self.training:
                warnings.warn(
                    "--reset-attention-mask is given, but some layers get no mask, so documents "
                    "see each other there, as in Megatron's own attention. Only the first and last "
                    "pipeline stages get one, and none with "
                    "--no-create-attention-mask-in-dataloader",
                    stacklevel=1,
                )
            return {"causal": self._causal}
        if masks.are_ids(hidden):
            if exporting():
                return {"causal": True, "mask": (hidden[:, :, None] == hidden[:, None])[:, None]}
            return {"causal": True, "documents": masks.starts_in(hidden, self)}
        if hidden.shape[-2] < queries:  # it hides keys, and says nothing of order
            return {"causal": self._causal, "mask": ~hidden.bool()}
        is_plain = self._causal and hidden.shape[1] == 1 and queries <= hidden.shape[-1]
        if is_plain and not exporting():  # a graph must serve any mask
            documents: Documents | None = masks.causal_documents(hidden, spans, self)
            if documents is not None:
                return {"causal": True, "documents": documents}
        return {"causal": bool(self.scale_mask_softmax.window_size), "mask": ~hidden.bool()}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Attend. With a KV cache, the queries are the last of the keys' tokens.

        Args:
            query: [sequence, batch, this rank's heads, dim]; packed, without the batch.
            key: Likewise, with grouped heads not expanded.
            value: Like `key`, of any width.
            attention_mask: [batch or 1, 1, queries or 1, keys], True where hidden; each
                key's document, as int64 [batch, keys]; or None.
            attn_mask_type: Not read, as in Megatron's module. It says `no_mask` after a prefill,
                which is wrong for more than one query.
            attention_bias: Refused, as in Megatron's module.
            packed_seq_params: Megatron's bounds of packed documents. They replace the mask.

        Returns:
            [sequence, batch, this rank's heads x the values' dim]; packed, without the batch.
        """
        if attention_bias is not None:
            raise ConfigError("attention_bias needs --transformer-impl transformer_engine")
        flat = query.dim() == 3
        if flat:
            query, key, value = query[:, None], key[:, None], value[:, None]
        group = self._context_group(packed_seq_params)
        queries, keys = query.shape[0], key.shape[0]
        length = keys * (1 if group is None else group.size())
        packed = getattr(packed_seq_params, "cu_seqlens_kv", None) is not None
        bounds = self._packed_bounds(packed_seq_params, length) if packed else [0, length]
        spans: Spans = [(length - queries, length)]
        if group is not None:
            if queries != keys:
                raise ConfigError("a KV cache cannot be split: use --context-parallel-size 1")
            spans = zigzag(bounds, group.rank(), group.size())
            key, value = context.gather(key, value, bounds, group)
        if packed:
            seen: dict[str, Any] = {"causal": True, "documents": [bounds[:-1]]}
        elif attention_mask is not None and attention_mask.shape[-1] != length:
            raise ConfigError(
                f"attention_mask has {attention_mask.shape[-1]} columns for {length} keys: it "
                "needs one for each key of the whole sequence"
            )
        else:
            seen = self._read_mask(attention_mask, spans, queries)
        dropout = self.attention_dropout.p if self.training else 0.0
        forks = dropout and not self.config.sequence_parallel  # as Megatron's module does
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            out = dense_attention(
                q, k, v, spans=spans, window=self._window, sink_logits=self.softmax_offset,
                scale=self._scale, dropout=dropout, **seen,
            )  # fmt: skip
        out = out.permute(2, 0, 1, 3).contiguous().flatten(2)
        return out[:, 0] if flat else out
