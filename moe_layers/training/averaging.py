"""Average gradients over a group: in buckets, in any mix of dtypes, dense or sparse."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_layers.parallel.groups import Group, size_of

BUCKET_BYTES = 32 << 20


@torch.no_grad()
def average(parameters: Sequence[Tensor], group: Group) -> None:
    """All-reduce gradients to their mean, in place. Call it on every rank of the group.

    A missing gradient counts as zeros, and stays missing only if it is missing on every rank.

    Args:
        parameters: the same ones on every rank, in the same order.
        group: the ranks to average over; None is this rank alone.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if size_of(group) == 1 or not trained:
        return
    kinds = torch.tensor([_kind(parameter.grad) for parameter in trained], device=trained[0].device)
    dist.all_reduce(kinds, dist.ReduceOp.MAX, group)
    dense = []
    for parameter, (is_dense, sparse_dims) in zip(trained, kinds.tolist(), strict=True):
        grad = parameter.grad
        if is_dense:
            parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
            dense.append(parameter.grad)
        elif sparse_dims:
            parameter.grad = _average_sparse(parameter, sparse_dims, group)
    in_flight = None
    for bucket in _buckets(dense):
        # One bucket travels while the next is packed; more would only cost memory.
        started = _start(bucket, group)
        if in_flight:
            _finish(*in_flight)
        in_flight = started
    if in_flight:
        _finish(*in_flight)


def _kind(grad: Tensor | None) -> tuple[int, int]:
    if grad is None:
        return 0, 0
    return (0, grad.sparse_dim()) if grad.is_sparse else (1, 0)


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    alike = defaultdict(list)
    for grad in grads:
        alike[grad.device, grad.dtype].append(grad)
    for same_kind in alike.values():
        bucket, size = list[Tensor](), 0
        for grad in same_kind:
            if bucket and size + grad.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(grad)
            size += grad.nbytes
        yield bucket


def _start(bucket: list[Tensor], group: Group) -> tuple[list[Tensor], Tensor, dist.Work]:
    flat = bucket[0].flatten() if len(bucket) == 1 else torch.cat([g.flatten() for g in bucket])
    flat = flat.contiguous().div_(size_of(group))  # before the sum, which could overflow in fp16
    return bucket, flat, dist.all_reduce(flat, group=group, async_op=True)


def _finish(bucket: list[Tensor], flat: Tensor, work: dist.Work) -> None:
    work.wait()
    for grad, part in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
        grad.copy_(part.view(grad.shape))


def _average_sparse(parameter: Tensor, sparse_dims: int, group: Group) -> Tensor:
    """By gathering every rank's entries, since NCCL cannot reduce a sparse tensor."""
    indices = parameter.new_zeros(0, sparse_dims, dtype=torch.long)
    values = parameter.new_zeros(0, *parameter.shape[sparse_dims:])
    if parameter.grad is not None:
        grad = parameter.grad.coalesce()
        indices, values = grad.indices().T, grad.values()

    def gather(rows: Tensor, counts: list[int]) -> Tensor:
        padded = F.pad(
            rows, (0, 0) * (rows.dim() - 1) + (0, max(*counts, 1) - len(rows))
        ).contiguous()
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    counts = gather(indices.new_tensor([len(indices)]), [1] * size_of(group)).tolist()
    indices, values = gather(indices, counts).T, gather(values, counts) / size_of(group)
    return torch.sparse_coo_tensor(
        indices, values, parameter.shape, check_invariants=False
    ).coalesce()
