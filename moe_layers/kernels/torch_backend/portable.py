"""The feed-forward in operators that every ONNX runtime has: each expert gathers its tokens.

Shapes are as in `kernels/ops/experts.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers.config import ACTIVATIONS, GLU
from moe_layers.kernels.torch_backend.experts import activate


def feed_forward(
    x: Tensor,
    experts: Tensor,
    scores: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    activation: str,
    glu: GLU,
    dropout: float,
) -> Tensor:
    count = w_in.shape[0]
    experts = experts.masked_fill((experts < 0) | (experts > count), count)
    chosen = (experts == torch.arange(count, device=x.device)[:, None, None]).any(2)  # [E, T]
    outputs = []
    for expert in range(count):
        rows = x.index_select(0, chosen[expert].nonzero()[:, 0])
        hidden = activate(_linear(rows, w_in, b_in, expert), *ACTIVATIONS[activation], glu)
        hidden = F.dropout(hidden, dropout) if dropout else hidden
        outputs.append(_linear(hidden, w_out, b_out, expert))
    # Row 0 is for the choices without an expert, and the others are in the order of `chosen`.
    table = torch.cat([x.new_zeros(1, x.shape[1]), *outputs])
    row_of = F.pad(chosen.flatten().long().cumsum(0).view_as(chosen), (0, 0, 0, 1))
    found = F.embedding(row_of.T.gather(1, experts), table)
    return (found * scores.masked_fill(experts == count, 0)[..., None]).sum(1).to(x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return F.linear(x, weight[expert], None if bias is None else bias[expert])
