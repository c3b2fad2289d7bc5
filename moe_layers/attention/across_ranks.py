"""The attention under context parallelism."""

from typing import Any

import torch
from torch import Tensor

from moe_layers.kernels.ops.attention import op
from moe_layers.kernels.ops.attention.work import Upstream
from moe_layers.kernels.ops.derivatives import refuse_create_graph
from moe_layers.parallel.context import Split


class AttendAcrossRanks(torch.autograd.Function):
    """It keeps only this rank's keys and values, and gathers the others' again for backward.

    `whole` has all keys and values. `own` are this rank's tensors, by `op.DIFFERENTIABLE`.
    """

    @staticmethod
    def forward(ctx: Any, ops: op.Ops, split: Split, whole: op.Operands, *own: Any) -> Tensor:
        out, lse = ops.forward(*whole)
        kept = whole._replace(**dict(zip(op.DIFFERENTIABLE, own, strict=True)))
        op.save_operands(ctx, kept, out, lse)
        ctx.ops, ctx.split = ops, split
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph(grad)
        own, results = op.saved_operands(ctx)
        k, v = ctx.split.gather(own.k, own.v)
        for_bias = ctx.needs_input_grad[3 + op.DIFFERENTIABLE.index("bias")]
        found = ctx.ops.gradients(own._replace(k=k, v=v), Upstream(grad, *results), for_bias)
        found["k"], found["v"] = ctx.split.scatter_sums(found["k"], found["v"])
        return None, None, None, *map(found.get, op.DIFFERENTIABLE)
