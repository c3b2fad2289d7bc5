"""The problem on which `auto` compares a back end's experts with PyTorch's before it uses them.

Shapes are as in `experts.py`. A GPU's kernels are compiled for the sizes, so there the problem has
the layer's own, and runs every binary that the layer can: for many rows and for decoding.
"""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.config import ACTIVATIONS
from moe_layers.kernels import select
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Buffers, Operands, Wanted, Work

DECODING_ROWS = 16  # up to this many rows per expert, a call counts as decoding
_BUSY_ROWS, _PERIOD = 600, 1_000_003


class Variant(NamedTuple):
    """What decides which code a call runs, besides its dtype and its number of tokens."""

    model_dim: int
    hidden_dim: int
    num_experts: int
    top_k: int
    activation: str
    bias: bool = False
    dropout: bool = False
    buffer_dtype: torch.dtype | None = None  # where the weights' gradients are accumulated
    clamp: float | None = None  # these three are the fields of `GLU`
    offset: float = 0.0
    sigmoid_slope: float = 1.0


@select.outside_compiled_graphs
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, *fields: Any) -> str:
    """`fields` are those of `Variant`."""
    if device.type == "cpu":  # one library serves all sizes; these have ragged edges
        fields = (144, 160, 4, 2, *fields[4:])

    def trial(backend: ModuleType) -> list[Tensor]:
        return [*self_check_results(backend, Variant(*fields), device, dtype)]

    return select.choose(requested, "experts", device, dtype, fields, trial)


@select.outside_compiled_graphs
def require_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Raises `BackendError` unless the back end can run. One that is named is not checked."""
    return select.choose(name, "experts", device, dtype, None, lambda _: [])


def self_check_results(
    backend: ModuleType, variant: Variant, device: torch.device, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Every result of a back end. At most four experts take part, and one of them is idle."""
    width, hidden, count, k = variant[:4]
    projected = hidden * (1 + ACTIVATIONS[variant.activation][1])
    source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}

    def grid(*shape: int, step: float) -> Tensor:
        """Values whose products sum exactly, so that no back end rounds across ReLU's kink."""
        size = math.prod(shape)
        period = (torch.randint(-2, 3, (min(size, _PERIOD),), **source) * step).to(device, dtype)
        return period.repeat(-(-size // _PERIOD))[:size].view(shape)

    # Both matrices lie in one storage, since a real layer's may fill much of the device.
    w_in = grid(count, projected, width, step=2.0 ** -(width.bit_length() // 2))
    w_out = w_in.view(-1)[: count * width * hidden].view(count, width, hidden)
    b_in = grid(count, projected, step=1 / 4) if variant.bias else None
    seen = sorted({0, min(1, count - 1), count // 2, count - 1})
    if backend is select.load("torch", "experts"):  # the reference needs no others
        w_in, w_out, b_in = w_in[seen], w_out[seen], None if b_in is None else b_in[seen]
        seen = [*range(len(seen))]
    busy = torch.tensor(seen[:1] + seen[2:] if count > 2 else seen, device="cpu")

    many = max(_BUSY_ROWS, 2 * DECODING_ROWS * count) // k + 1
    for tokens in (many, max(min(5, DECODING_ROWS * count // k), 1)):
        chosen = busy[torch.randint(len(busy), (tokens, k), **source)]
        chosen[torch.rand(tokens, k, **source) * tokens * k > 0.9 * _BUSY_ROWS] = count
        plan = backend.plan(chosen.to(device), len(w_in), None).with_rows(tokens)
        x = grid(tokens, width, step=2 if variant.clamp else 1 / 2)  # to pass clamps such as 7
        grad = grid(tokens, width, step=1 / 8)
        scores = torch.rand(tokens, k, dtype=torch.float32, **source).to(device)
        keys = torch.randint(2**31, (tokens, k), dtype=torch.int32, **source).to(device)
        for rate in (0.0, 0.25)[: 1 + variant.dropout]:
            work = Operands(
                x, scores, w_in, b_in, w_out, None, keys if rate else None, variant.activation,
                variant.clamp, variant.offset, variant.sigmoid_slope, rate, dtype,
            ).work(plan)  # fmt: skip
            y, pre = backend.forward(work, True)
            yield from (y, backend.forward(work, False)[0])
            wanted = Wanted(True, False, variant.bias, False)
            found = backend.backward(work, pre, grad, wanted, Buffers())
            yield from (found.x, found.scores, *([found.b_in[seen]] if variant.bias else ()))
        for name in ("w_in", "w_out") if tokens == many else ():
            for into in dict.fromkeys((None, variant.buffer_dtype)):
                yield _weight_gradient(backend, work, pre, grad, name, into)[seen]


def _weight_gradient(
    backend: ModuleType, work: Work, pre: Tensor, grad: Tensor, name: str, into: torch.dtype | None
) -> Tensor:
    """One at a time, and of a large one only some rows, to save memory."""
    buffer = Buffer(torch.full_like(getattr(work, name), 0.5, dtype=into), True) if into else None
    wanted = Wanted(x=False, w_in=name == "w_in", b_in=False, w_out=name == "w_out")
    found = backend.backward(work, pre, grad, wanted, Buffers(**{name: buffer}))
    gradient: Tensor = getattr(found, name)
    return gradient[:, :: gradient.shape[1] // 256 | 1]  # an odd step meets every place in a tile
