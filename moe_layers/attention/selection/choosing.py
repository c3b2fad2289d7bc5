"""`TopK`: which blocks each query token reads, and what its indexer learns from that."""

import torch
from torch import Tensor

from moe_layers.attention.patterns import Layout, TopK
from moe_layers.attention.selection.indexer import Index
from moe_layers.kernels.ops.attention.indexer_loss import summed_loss, summed_recall
from moe_layers.kernels.ops.attention.op import Operands
from moe_layers.kernels.ops.attention.scoring import choose_blocks
from moe_layers.options import ConfigError
from moe_layers.parallel.context import GatherTokens, Split
from moe_layers.parallel.groups import Group, rank_in, size_of
from moe_layers.parallel.shared_tokens import SumGradients, SumOutputs, summed


def check_index(index: Index | None, pattern: Layout, q: Tensor, k: Tensor, ranks: int) -> None:
    """`ranks` share out the heads."""
    if (index is None) == (getattr(pattern, "scorer", None) == "indexer"):
        raise ConfigError(
            "TopK(scorer='indexer') needs the argument index=indexer(x)"
            if index is None
            else f"index cannot be used with {pattern}: use TopK(scorer='indexer')"
        )
    if index is None:
        return
    if not isinstance(index, Index):
        raise TypeError(f"index is a {type(index).__name__}: pass what an Indexer returns")
    width = index.queries.shape[-1]
    needed = (len(q), k.shape[1] * ranks, q.shape[2], width), (len(q), 1, k.shape[2], width)
    if (index.queries.shape, index.keys.shape) != needed:
        raise ValueError(
            f"the index's queries and keys have shapes {[*index.queries.shape]} and "
            f"{[*index.keys.shape]}, not {[*needed[0]]} and {[*needed[1]]}: give the Indexer the "
            "key-value heads of all ranks, and with a KV cache keep the index's earlier keys too"
        )
    if pattern.block % index.pool:
        raise ConfigError(f"pool={index.pool} is not allowed: use a divisor of {pattern.block}")


def own_index(index: Index, tensor: Group, split: Split | None) -> Index:
    """This tensor rank's heads, and the keys of all context ranks. Gradients come back whole."""
    queries, keys = index.queries, index.keys
    if size_of(tensor) > 1:
        queries, keys = SumGradients.apply(tensor, queries, keys)
        queries = queries.chunk(size_of(tensor), 1)[rank_in(tensor)]
    if split is not None:
        keys = GatherTokens.apply(split, keys)
    return index._replace(queries=queries, keys=keys)


def choose(
    pattern: TopK, operands: Operands, index: Index | None, favoured: Tensor | None = None
) -> Tensor:
    q, k = (operands.q, operands.k) if index is None else (index.queries, index.keys)
    chosen: Tensor = choose_blocks(
        q.detach(), k.detach(), operands.padding, operands.documents, operands.spans, pattern.block,
        pattern.num_blocks, pattern.num_local_blocks, pattern.num_global_blocks, operands.causal,
        operands.scale, pattern.block if index is None else index.pool, index is None, favoured,
    )  # fmt: skip
    return chosen


def loss_and_recall(
    pattern: TopK, operands: Operands, index: Index, chosen: Tensor, tensor: Group, context: Group
) -> tuple[Tensor, Tensor]:
    """Means over all heads. The context ranks' losses average to that of the whole sequences."""
    q, k, padding = operands.q.detach(), operands.k.detach(), operands.padding
    attention = (
        q, k, padding, operands.documents, operands.spans, operands.block, operands.causal,
        operands.scale, operands.softcap,
    )  # fmt: skip
    covered = None if index.dense else chosen
    skipped = (pattern.num_local_blocks, pattern.num_global_blocks) if index.skip_forced else (0, 0)
    loss = summed_loss(index.queries, index.keys, covered, index.pool, *skipped, *attention)
    if size_of(tensor) > 1:
        loss = SumOutputs.apply(loss, tensor)
    found, whole = summed(summed(summed_recall(chosen, *attention), tensor), context)
    if padding is None:
        queries = torch.full_like(whole, len(q) * q.shape[2])
    elif operands.spans:
        queries = (~padding).sum() / size_of(context)
    else:
        queries = (~padding[:, k.shape[2] - q.shape[2] :]).sum()
    rows = torch.where(queries > 0, queries, 1) * (k.shape[1] * size_of(tensor))
    return loss / rows, torch.where(whole > 0, found / whole, 1)
