"""An `Indexer` beside Megatron's self-attention. Tensors are [sequence, batch, ...]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import (
    _yarn_get_concentration_factor_from_config,
)
from torch import Tensor

from moe_layers import Index, Indexer


class IndexerInputs(NamedTuple):
    """What the self-attention has, and does not pass to its `core_attention`."""

    hidden: Tensor
    angles: Tensor | None = None  # of the queries' rotary embedding
    cache: Any = None  # the inference context


def build_indexer(config: Any, settings: Any) -> Indexer:
    """Whole on every tensor-parallel rank."""
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    with torch.random.fork_rng(
        [] if device == "cpu" else [device]
    ):  # other weights stay as they were
        indexer = Indexer(
            config.hidden_size, config.num_query_groups, config.kv_channels,
            **settings.indexer_options(), device=device, dtype=config.params_dtype,
        )  # fmt: skip
    for weight in indexer.parameters():  # then each rank has the gradient of its own tokens
        vars(weight)["sequence_parallel"] = config.sequence_parallel
    return indexer


@torch.no_grad()
def start_from_projections(indexer: Indexer, attention: Any) -> None:
    """All tensor-parallel ranks must call it."""
    config, weight = attention.config, attention.linear_qkv.weight
    if weight.is_meta:
        return
    # Each group has its queries, their gates if there are any, a key and a value.
    groups = weight.view(attention.num_query_groups_per_partition, -1, *indexer.k_weight.shape)
    queries = groups[:, : config.num_attention_heads // config.num_query_groups].float().mean(1)
    own = torch.stack([queries, groups[:, -2].float()], 1).cuda()
    whole = tensor_parallel.gather_from_sequence_parallel_region(
        own, group=attention.pg_collection.tp
    )
    indexer.start_from(*(part.flatten(0, 1).to(weight.device) for part in whole.unbind(1)))


@torch.no_grad()
def normalized(hidden: Tensor, projection: Any, config: Any) -> Tensor:
    """Transformer Engine has the layer's norm inside its `projection`."""
    if (gain := getattr(projection, "layer_norm_weight", None)) is None:
        return hidden.detach()
    gain, epsilon = gain + int(config.layernorm_zero_centered_gamma), config.layernorm_epsilon
    if config.normalization == "RMSNorm":
        return F.rms_norm(hidden.to(gain.dtype), gain.shape, gain, epsilon)
    return F.layer_norm(
        hidden.to(gain.dtype), gain.shape, gain, projection.layer_norm_bias, epsilon
    )


def index_of(core: Any, inputs: IndexerInputs, cu_seqlens: Tensor | None) -> Index:
    """The index of a call of `core`, a `SparseCoreAttention`, with the cache's earlier keys."""
    config, groups = core.config, core.pg_collection

    def rotate(heads: Tensor) -> Tensor:
        x = heads.permute(2, 0, 1, 3)
        if config.sequence_parallel:  # the attention sums the ranks' gradients itself
            x = tensor_parallel.gather_from_sequence_parallel_region(x, False, groups.tp)
        if inputs.angles is not None:
            x = apply_rotary_pos_emb(
                x if cu_seqlens is None else x[:, 0], inputs.angles, config, cu_seqlens,
                _yarn_get_concentration_factor_from_config(config), groups.cp,
            ).view_as(x)  # fmt: skip
        return x.permute(1, 2, 0, 3)

    index: Index = core.indexer(inputs.hidden.transpose(0, 1), rotate)
    if inputs.cache is None:
        return index
    return index._replace(keys=_with_cache(index.keys, inputs.cache, core.layer_number))


def _with_cache(keys: Tensor, cache: Any, layer_number: int) -> Tensor:
    """They lie among the keys and values, as a pair, so that beam search reorders them too."""
    memory, name = cache.key_value_memory_dict, ("index", layer_number)
    if name not in memory:
        empty = keys.new_empty(cache.max_sequence_length, cache.max_batch_size, 1, keys.shape[3])
        memory[name] = empty, empty[..., :0]
    first, end = cache.sequence_len_offset, cache.sequence_len_offset + keys.shape[2]
    kept: Tensor = memory[name][0][:end, cache.batch_size_offset :][:, : len(keys)]
    kept[first:] = keys.permute(2, 0, 1, 3)
    return kept.permute(1, 2, 0, 3)
