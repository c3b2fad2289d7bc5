"""Sparse attention in the `core_attention` slot. Tensors are [sequence, batch, heads, dim]."""

from typing import Any, NoReturn

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from moe_layers import Groups, SparseAttention
from moe_layers.options import ConfigError
from moe_megatron.checkpoint.sharded_state import LAYOUT_KEY
from moe_megatron.config.options import PluginOptions
from moe_megatron.training.step_end import stock_globals

# Fields that the attention cannot honour, with the one value that each may have besides None.
REFUSED = {
    "context_parallel_size": 1,
    "window_size": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "multi_latent_attention": False,
    "experimental_attention_variant": None,
    "qk_clip": False,
    "log_max_attention_logit": False,
    "flash_decode": False,
    "fp8_dot_product_attention": False,
    "fp8_multi_head_attention": False,
    "cuda_graph_impl": "none",
    "mtp_num_layers": None,
}


def refuse_for_attention(config: Any) -> None:
    """Raise a `ConfigError` for a field of `config` that sparse attention cannot honour."""
    for name, allowed in REFUSED.items():
        if (value := getattr(config, name, None)) not in (None, allowed):
            raise ConfigError(
                f"{name}={value!r} cannot be used with --sparse-attention: use {allowed!r}"
            )


def _stock_argument(name: str) -> Any:
    """What the config does not hold, but the arguments of `megatron.training` do."""
    return getattr(stock.get_args(), name, None) if (stock := stock_globals()) else None


def _sequence_length() -> int:
    if not (length := _stock_argument("seq_length")):
        raise ConfigError(
            "the longest sequence is not known: add --sparse-attention-max-seq-length"
        )
    return int(length)


def _documents_of_mask(hidden: Tensor, batch: int) -> Tensor | None:
    """Document ids [batch, length] from a mask [batch or 1, 1, length, length]; None for one."""
    grid = hidden[:, 0].bool()
    begins = torch.nn.functional.pad(grid.diagonal(-1, 1, 2), (1, 0), value=True)
    position = torch.arange(grid.shape[1], device=grid.device)
    visible = position - (position * begins).cummax(1).values + 1
    counts = torch.cat([rows.sum(2) for rows in grid.split(256, 1)], 1)  # a sum copies to int64
    if not torch.equal(grid.shape[2] - counts, visible):
        raise ConfigError(
            "sparse attention takes only a causal attention_mask, whole or per document"
        )
    return begins.cumsum(1).expand(batch, -1) if begins[:, 1:].any() else None


def _refuse_padding_before_tokens(hidden: Tensor) -> None:
    """Of a mask [batch, 1, 1, length]. Causal attention never sees padding that comes last."""
    if (hidden[..., :-1].bool() & ~hidden[..., 1:].bool()).any():
        raise ConfigError(
            "sparse attention takes padding only at a sequence's end: pad on the right"
        )


def _refuse_dense_kernel(feature: str) -> NoReturn:
    raise ConfigError(
        f"{feature} cannot be used with --sparse-attention, because Megatron would run its own "
        "dense kernel: use static batching (StaticInferenceContext) without flash_decode"
    )


class SparseSelfAttention(SelfAttention):
    """Megatron's `SelfAttention`, without the inference paths that skip `core_attention`."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Takes and returns what `SelfAttention.forward` does."""
        context = options.get("inference_context") or options.get("inference_params")
        if context is not None and context.is_dynamic_batching():
            _refuse_dense_kernel("dynamic batching")
        if context is not None and self.config.flash_decode:  # an engine may set it late
            _refuse_dense_kernel("flash_decode")
        return super().forward(*arguments, **options)

    def flash_decode(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses a caller that has not come through `forward`."""
        _refuse_dense_kernel("flash_decode")

    def flash_decode_and_prefill(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses a caller that has not come through `forward`."""
        _refuse_dense_kernel("dynamic batching")


class SparseCoreAttention(MegatronModule):
    """`SparseAttention` with the arguments of Megatron's `DotProductAttention`."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        softmax_scale: float | None = None,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        super().__init__(config)
        settings = PluginOptions.of(config).attention
        self.layer_number, self.pg_collection = layer_number, pg_collection
        self._resets_mask = bool(_stock_argument("reset_attention_mask"))
        self.sparse = SparseAttention(
            settings.layout(layer_number - 1, causal=True),
            config.num_attention_heads,
            settings.max_seq_length or _sequence_length(),
            causal=True,
            dropout=config.attention_dropout,
            scale=softmax_scale,
            backend=settings.backend,
            groups=Groups(tensor=pg_collection.tp),
            device="cpu",
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> Tensor:
        """Attend causally over the attention layout.

        Args:
            query: [sequence, batch, this rank's heads, dim]; packed, without the batch.
            key: Likewise, with grouped heads not expanded.
            value: Like `key`.
            attention_mask: [batch or 1, 1, sequence, sequence], True where hidden: causal, as a
                whole or per document. Or None.
            attention_bias: Added to the scores.
            packed_seq_params: Megatron's bounds of packed documents.

        Returns:
            [sequence, batch, this rank's heads x dim]
        """
        documents = None
        if packed_seq_params is not None:  # one long sequence, without the batch dimension
            query, key, value = (x.view(len(x), 1, *x.shape[-2:]) for x in (query, key, value))
            padded = packed_seq_params.cu_seqlens_kv_padded
            starts = packed_seq_params.cu_seqlens_kv if padded is None else padded
            positions = torch.arange(len(key), device=key.device)
            documents = torch.searchsorted(starts, positions, right=True)[None]
        elif attention_mask is None:
            if self._resets_mask and len(query) == len(key):
                raise ConfigError(
                    f"--reset-attention-mask is given, but layer {self.layer_number}'s sparse "
                    "attention gets no mask, so documents would see each other: drop "
                    "--no-create-attention-mask-in-dataloader, and keep sparse layers on the first "
                    "and last pipeline stages, which alone read the data; or pack the sequences"
                )
        elif attention_mask.shape[-2:] == (len(query), len(key)) == (len(key),) * 2:
            documents = _documents_of_mask(attention_mask, query.shape[1])
        elif attention_mask.shape[-2:] == (1, len(key)):
            _refuse_padding_before_tokens(attention_mask)
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        # Each tensor rank's heads get a dropout of their own.
        with tensor_parallel.get_cuda_rng_tracker().fork():
            out: Tensor = self.sparse(q, k, v, bias=attention_bias, document_ids=documents)
        return out.permute(2, 0, 1, 3).flatten(2)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """The attention layout, under a key per layer: only some layers may have one to stack."""
        replica = (0, self.pg_collection.tp.rank(), metadata["dp_cp_group"].rank())
        key = f"{prefix}{LAYOUT_KEY}{self.layer_number - 1}"
        return {
            f"{prefix}sparse.{name}": ShardedTensor.from_rank_offsets(
                key + name.removeprefix("layout"), tensor, replica_id=replica
            )
            for name, tensor in self.sparse.state_dict().items()
        }
