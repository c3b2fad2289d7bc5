"""Refuse what the attention cannot take, and say what to change."""

import torch
from torch import Tensor

from moe_layers.kernels.exporting import exporting
from moe_layers.kernels.ops.derivatives import refuse_transforms
from moe_layers.kernels.precision import compute_dtype
from moe_layers.kernels.select import FLOATS, INTEGERS
from moe_layers.options import ConfigError

MAX_HEAD_DIM = 256


def check_tensors(q: Tensor, k: Tensor, v: Tensor, **others: Tensor | None) -> None:
    """The projections, and the devices of all."""
    given = {"q": q, "k": k, "v": v} | {name: x for name, x in others.items() if x is not None}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a tensor")
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}: move it to q's device, {q.device}")
    _check_projections(q, k, v)


def check_extras(
    q: Tensor,
    keys: int,
    padding: Tensor | None,
    documents: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> None:
    batch, heads, queries, _ = q.shape
    if sinks is not None and (not sinks.is_floating_point() or sinks.shape != (heads,)):
        raise ValueError(
            f"sink_logits is {sinks.dtype} {[*sinks.shape]}: "
            f"pass floats, one for each of q's heads, [{heads}]"
        )
    if padding is not None and (padding.dtype != torch.bool or padding.shape != (batch, keys)):
        raise ValueError(
            f"key_padding_mask is {padding.dtype} {[*padding.shape]}: "
            f"pass torch.bool [batch, keys] = {[batch, keys]}, True on padding"
        )
    if documents is not None and (
        documents.is_floating_point() or documents.shape != (batch, keys)
    ):
        raise ValueError(
            f"document_ids is {documents.dtype} {[*documents.shape]}: "
            f"pass integers, [batch, keys] = {[batch, keys]}"
        )
    if bias is not None:
        full = (batch, heads, queries, keys)
        pairs = zip(reversed(bias.shape), reversed(full), strict=False)
        if not bias.is_floating_point() or bias.dim() > 4 or any(a not in (1, b) for a, b in pairs):
            raise ValueError(
                f"bias is {bias.dtype} {[*bias.shape]}: "
                f"pass floats that broadcast to [batch, heads, queries, keys] = {[*full]}"
            )


def check_blocks(blocks: Tensor, q: Tensor, k: Tensor) -> None:
    if not isinstance(blocks, Tensor):
        raise TypeError(f"blocks is a {type(blocks).__name__}: pass a tensor")
    needed = (*k.shape[:2], q.shape[2])
    if blocks.dtype not in INTEGERS or blocks.shape[:-1] != needed or not blocks.shape[-1]:
        raise ValueError(
            f"blocks is {blocks.dtype} {[*blocks.shape]}: pass integers, "
            f"[batch, key heads, queries, n] = [{', '.join(map(str, needed))}, at least 1]"
        )


def refuse_other_graphs(*tensors: Tensor | None) -> None:
    refuse_transforms(tensors)
    if exporting():
        raise ConfigError("SparseAttention cannot be exported: ONNX has no operator for it")


def _check_projections(q: Tensor, k: Tensor, v: Tensor) -> None:
    def refuse(remedy: str) -> ValueError:
        return ValueError(
            f"q, k and v have shapes {[*q.shape]}, {[*k.shape]}, {[*v.shape]}: {remedy}"
        )

    if not q.dim() == k.dim() == v.dim() == 4 or k.shape[:3] != v.shape[:3]:
        raise refuse(
            "pass [batch, heads, length, head_dim], with k and v alike but for their width"
        )
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise refuse("give them the same batch and head_dim")
    if not (1 <= q.shape[3] <= MAX_HEAD_DIM and 1 <= v.shape[3] <= MAX_HEAD_DIM):
        raise refuse(f"use a head_dim of 1 to {MAX_HEAD_DIM}")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise refuse("the heads of k and v must divide those of q")
    if q.shape[2] > k.shape[2]:
        raise refuse("pass at least as many keys as queries")
    dtypes = [tensor.dtype for tensor in (q, k, v)]
    if {*dtypes} - {*FLOATS} or len({compute_dtype(tensor) for tensor in (q, k, v)}) > 1:
        raise ValueError(f"q, k and v have dtypes {dtypes}: give all of them one of {FLOATS}")
