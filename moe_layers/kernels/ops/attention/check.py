"""Choose the attention's back end, by a trial of the variant that is about to run."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels import select
from moe_layers.kernels.ops.attention.op import Operands, run_backward, run_forward
from moe_layers.kernels.ops.attention.work import Upstream


class Variant(NamedTuple):
    """What decides which code runs."""

    kernel: str
    block: int
    dim: int
    value_dim: int
    causal: bool
    group: int = 1  # query heads for each key head
    biased: bool = False
    padded: bool = False
    dropout: bool = False
    capped: bool = False
    windowed: bool = False


def backend_for(requested: str, operands: Operands) -> str:
    q, k, v = operands[:3]
    # A compiled graph decides a branch, where it would keep a comparison symbolic.
    capped, windowed = (True if x else False for x in (operands.softcap, operands.window))  # noqa: SIM210
    variant = Variant(
        operands.kernel, operands.block, q.shape[3], v.shape[3], operands.causal,
        q.shape[1] // k.shape[1], operands.bias is not None, operands.padding is not None,
        operands.keys is not None, capped, windowed,
    )  # fmt: skip
    return choose_backend(requested, q.device, q.dtype, *variant)


def trial_results(
    backend: ModuleType, variant: Variant, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Three blocks and a ragged one, of which some are skipped."""
    source: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    block, heads = variant.block, variant.group
    length = 3 * block + 5

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, **source).to(device, dtype)

    q, k = (normal(1, count, length, variant.dim) for count in (heads, 1))
    grad, v = (normal(1, count, length, variant.value_dim) for count in (heads, 1))
    layout = torch.ones(1, 4, 4, dtype=torch.bool, device="cpu")
    layout[0, 3, 1] = False
    blocks = torch.rand(1, 1, length, 5, **source).argsort()[..., :3].to(device) - 1
    padding = (torch.arange(length, device=device) >= length - 3)[None]
    keys = torch.randint(2**31, q.shape[:3], dtype=torch.int32, **source).to(device)
    operands = Operands(
        q, k, v, block, variant.causal, variant.dim**-0.5, max_length=length,
        bias=normal(length, length, dtype=torch.float32) if variant.biased else None,
        padding=padding if variant.padded else None, keys=keys if variant.dropout else None,
        layout=layout, blocks=blocks if variant.kernel == "selected" else None,
        dropout=0.25 * variant.dropout, softcap=2.0 * variant.capped,
        window=(2 * block + 3) * variant.windowed, first_tokens=2 * variant.windowed,
    )  # fmt: skip
    out, lse = run_forward(backend, operands)
    return [out, *run_backward(backend, operands, Upstream(grad, out, lse), False)]


@select.outside_compiled_graphs
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, *fields: Any) -> str:
    """`fields` are those of a `Variant`."""
    variant = Variant(*fields)
    return select.choose(
        requested, variant.kernel, device, dtype, variant,
        lambda backend: trial_results(backend, variant, device, dtype),
    )  # fmt: skip
