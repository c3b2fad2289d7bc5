"""Sparse attention in the `core_attention` slot. Tensors are [sequence, batch, heads, dim]."""

from typing import Any, NoReturn

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from moe_layers import Groups, Indexer, SparseAttention
from moe_layers.options import ConfigError
from moe_layers.parallel.sizes import zigzag
from moe_megatron.checkpoint.sharded_state import INDEXER_KEY, LAYOUT_KEY
from moe_megatron.config.attention.layers import indexed_layers, layout_of
from moe_megatron.config.options import PluginOptions
from moe_megatron.model.attention import indexing, masks
from moe_megatron.model.attention.latent import LatentSelfAttention
from moe_megatron.training.indexers import IndexerLosses
from moe_megatron.training.step_end import stock_globals


def _stock_argument(name: str) -> Any:
    """What the config does not hold, but the arguments of `megatron.training` do."""
    return getattr(stock.get_args(), name, None) if (stock := stock_globals()) else None


def _sequence_length() -> int:
    if not (length := _stock_argument("seq_length")):
        raise ConfigError(
            "the longest sequence is not known: add --sparse-attention-max-seq-length"
        )
    return int(length)


def _refuse_dense_kernel(feature: str) -> NoReturn:
    raise ConfigError(
        f"{feature} cannot be used with --sparse-attention, because Megatron would run its own "
        "dense kernel: use static batching (StaticInferenceContext) without flash_decode"
    )


class _WithoutDenseKernels:
    """Refuses the inference paths that skip `core_attention`."""

    config: Any

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Takes and returns what Megatron's does."""
        context = options.get("inference_context") or options.get("inference_params")
        if context is not None and context.is_dynamic_batching():
            _refuse_dense_kernel("dynamic batching")
        if context is not None and self.config.flash_decode:  # an engine may set it late
            _refuse_dense_kernel("flash_decode")
        return super().forward(*arguments, **options)  # type: ignore[misc]

    def flash_decode(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses a caller that has not come through `forward`."""
        _refuse_dense_kernel("flash_decode")

    def flash_decode_and_prefill(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses a caller that has not come through `forward`."""
        _refuse_dense_kernel("dynamic batching")


class SparseSelfAttention(_WithoutDenseKernels, SelfAttention):
    """Megatron's `SelfAttention`, which also hands an indexer its inputs."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if (indexer := getattr(self.core_attention, "indexer", None)) is not None:
            # It keeps no scores anyway, and a second call would lack the indexer's inputs.
            self.checkpoint_core_attention = False
            indexing.start_from_projections(indexer, self)
            self.register_load_state_dict_post_hook(_start_new_indexer)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *rest: Any, **options: Any) -> Any:
        """Takes and returns what Megatron's does."""
        found = super().get_query_key_value_tensors(hidden_states, *rest, **options)
        if getattr(self.core_attention, "indexer", None) is not None:
            hidden = indexing.normalized(hidden_states, self.linear_qkv, self.config)
            self.core_attention.indexer_inputs = indexing.IndexerInputs(hidden)
        return found

    def _adjust_key_value_for_inference(self, cache: Any, *rest: Any, **options: Any) -> Any:
        found = super()._adjust_key_value_for_inference(cache, *rest, **options)
        if inputs := getattr(self.core_attention, "indexer_inputs", None):
            angles = found[3] and found[3][0]
            self.core_attention.indexer_inputs = inputs._replace(angles=angles, cache=cache)
        return found


def _start_new_indexer(attention: SparseSelfAttention, _: Any) -> None:
    if (core := attention.core_attention).indexer_is_new:
        core.indexer_is_new = False
        indexing.start_from_projections(core.indexer, attention)


class _SparseMLA(_WithoutDenseKernels, MLASelfAttention):
    pass


class _SparseLatent(_WithoutDenseKernels, LatentSelfAttention):
    pass


SPARSE_TWINS = {
    SelfAttention: SparseSelfAttention,
    MLASelfAttention: _SparseMLA,
    LatentSelfAttention: _SparseLatent,
}


class SparseCoreAttention(MegatronModule):
    """`SparseAttention` with the arguments of Megatron's `DotProductAttention`."""

    indexer: Indexer | None
    indexer_inputs: indexing.IndexerInputs | None = None
    indexer_is_new = False  # a checkpoint without it has just been loaded
    softmax_offset: Tensor | None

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
        layout = layout_of(config, layer_number - 1)
        context = pg_collection.cp if config.context_parallel_size > 1 else None
        self.sparse = SparseAttention(
            layout,
            config.num_attention_heads,
            settings.max_seq_length or _sequence_length(),
            causal=True,
            dropout=config.attention_dropout,
            scale=softmax_scale,
            softcap=getattr(config, "attn_logit_softcapping", None),
            backend=settings.backend,
            groups=Groups(tensor=pg_collection.tp, context=context),
            device="cpu",
        )
        self._add_sinks()
        self.indexer = None
        if layer_number - 1 in (indexed := indexed_layers(config)):
            self.indexer = indexing.build_indexer(config, settings)
            self.indexer_losses = IndexerLosses(config, settings.loss_weight / len(indexed))

    def _add_sinks(self) -> None:
        """Under Megatron's name. All heads' are drawn, so that the tensor ranks have no say."""
        config, tensor = self.config, self.pg_collection.tp
        if config.softmax_type == "vanilla":
            self.softmax_offset = None
            return
        whole = torch.zeros(config.num_attention_heads, dtype=config.params_dtype, device="cpu")
        if config.softmax_type == "learnable" and config.perform_initialization:
            config.init_method(whole)
        own = whole.chunk(tensor.size())[tensor.rank()].clone()
        if config.softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(
                own if config.use_cpu_initialization else own.cuda()
            )
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        else:
            self.register_buffer("softmax_offset", own.cuda(), persistent=False)

    def _documents(self, hidden: Tensor | None, query: Tensor, keys: int) -> Tensor | None:
        """Ids [batch, the whole length] from an `attention_mask`; None for one document."""
        queries, batch, context = len(query), query.shape[1], self.sparse.groups.context
        if hidden is None:
            if self._resets_mask and queries == keys:
                raise ConfigError(
                    f"--reset-attention-mask is given, but layer {self.layer_number}'s sparse "
                    "attention gets no mask, so documents would see each other: drop "
                    "--no-create-attention-mask-in-dataloader, and keep sparse layers on the first "
                    "and last pipeline stages, which alone read the data; or pack the sequences"
                )
            return None
        if masks.are_ids(hidden):
            return hidden
        length = keys if context is None else keys * context.size()
        if hidden.shape[-2:] == (queries, length) and queries == keys:
            spans = (
                [(0, keys)]
                if context is None
                else zigzag([0, length], context.rank(), context.size())
            )
            ids = masks.document_ids(hidden, spans, self)
            return None if ids is None else ids.expand(batch, -1)
        if hidden.shape[-2:] == (1, length):
            masks.refuse_padding_before_tokens(hidden, self)
        elif context is not None:
            raise ConfigError(
                f"attention_mask has shape {[*hidden.shape]}: it needs a row for each of this "
                f"rank's {queries} queries, and a column for each of the {length} keys"
            )
        return None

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
            value: Like `key`, of any width.
            attention_mask: [batch or 1, 1, sequence, the whole sequence], True where hidden:
                causal, as a whole or per document. Or each key's document, as int64 [batch, keys].
                Or None.
            attention_bias: Added to the scores.
            packed_seq_params: Megatron's bounds of packed documents.

        Returns:
            [sequence, batch, this rank's heads x the values' dim]
        """
        starts, options = None, dict[str, Any](bias=attention_bias, sink_logits=self.softmax_offset)
        if packed_seq_params is None:
            options["document_ids"] = self._documents(attention_mask, query, len(key))
        else:  # one long sequence, without the batch dimension
            query, key, value = (x.view(len(x), 1, *x.shape[-2:]) for x in (query, key, value))
            padded = packed_seq_params.cu_seqlens_kv_padded
            starts = packed_seq_params.cu_seqlens_kv if padded is None else padded
            length = len(key) * self.config.context_parallel_size
            options["document_ids"] = masks.packed_ids(starts, length, self)
            if self.sparse.groups.context is not None:
                options["context_bounds"] = sorted({*masks.bounds_of(starts, self), length})
        if self.indexer is not None:
            inputs, self.indexer_inputs = self.indexer_inputs, None
            if inputs is None:
                raise ConfigError("an indexer needs its layer's input: call the self-attention")
            options["index"] = indexing.index_of(self, inputs, starts)
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        # Each tensor rank's heads get a dropout of their own.
        with tensor_parallel.get_cuda_rng_tracker().fork():
            found = self.sparse(q, k, v, **options)
        out: Tensor = found if self.indexer is None else self.indexer_losses.attach(found)
        return out.permute(2, 0, 1, 3).flatten(2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """What a dense checkpoint lacks starts anew. `resuming` decides whether it may."""
        for name, stored in self.sparse._plain_state.items():
            if (key := f"{prefix}sparse.{name}") not in state_dict:
                state_dict[key] = stored.for_state_dict()
        if self.indexer is not None and f"{prefix}indexer.step" not in state_dict:
            state_dict |= self.indexer.state_dict(prefix=f"{prefix}indexer.")
            self.indexer_is_new = True
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Layouts and indexers have keys per layer: only some layers may have them to stack."""
        tensor, data = self.pg_collection.tp, metadata["dp_cp_group"]
        replica, key = (
            (0, tensor.rank(), data.rank()),
            f"{prefix}{LAYOUT_KEY}{self.layer_number - 1}",
        )
        state: dict[str, Any] = {}
        for name, own in self.state_dict(keep_vars=True).items():
            if name == "softmax_offset":
                state |= make_sharded_tensors_for_checkpoint(
                    {name: own},
                    prefix,
                    {name: 0},
                    sharded_offsets,
                    tp_group=tensor,
                    dp_cp_group=data,
                )
                continue
            rest = name.removeprefix("sparse.layout").replace("indexer.", INDEXER_KEY)
            state[prefix + name] = ShardedTensor.from_rank_offsets(
                key + rest, own, replica_id=replica
            )
        return state
