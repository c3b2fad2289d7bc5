"""The causal sparse attention, beside dense attention and FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers import SparseAttention, layouts
from moe_layers.attention.patterns import Layout
from moe_recipes.bench.race import OURS, Contender, differentiating, race

DENSE, FLEX = "dense", "FlexAttention"


def big_bird(block: int) -> Layout:
    return layouts.BigBird(block=block, num_random_blocks=2, attention="unidirectional")


def _flex(layout: Tensor, block: int, tokens: int) -> Callable[..., Any]:
    """Blocks off the diagonal are declared full, so that it skips their mask."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks[None].int().argsort(dim=-1, descending=True, stable=True)
        return blocks[None].sum(-1).int(), order.int()

    mask = BlockMask.from_kv_blocks(
        *listed(layout.triu()), *listed(layout.tril(-1)), BLOCK_SIZE=block,
        mask_mod=lambda batch, head, query, key: key <= query, seq_lengths=(tokens, tokens),
    )  # fmt: skip
    # Its default tiles on a GPU are 128 wide, and must divide the block.
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
    tiles: Any = dict.fromkeys(names, block) if layout.is_cuda and block < 128 else None
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=mask, kernel_options=tiles)


def measure(
    pattern: Layout,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    rounds: int = 5,
    backward: bool = True,
    peers: tuple[str, ...] = (DENSE, FLEX),
    backend: str = "auto",
) -> dict[str, Any]:
    """`shape` is heads, tokens and head_dim."""
    (heads, tokens, dim), block = shape, pattern.block
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(1, *shape, dtype=dtype, device=device) for _ in range(4))
    inputs = [tensor.requires_grad_(backward) for tensor in inputs]
    ours, plain = (
        SparseAttention(pattern, heads, tokens, causal=True, backend=name, device=device)
        for name in (backend, "torch")
    )
    blocks = ours.layout.shape[-1]
    live, causal = int(ours.layout.sum()) / len(ours.layout), blocks * (blocks + 1) / 2
    per_block = (14 if backward else 4) * heads * block * block * dim

    def entered(attend: Callable[..., Any], count: float = live) -> Contender:
        step = differentiating(lambda: attend(*inputs), inputs, grad if backward else None)
        return Contender(step, count * per_block)

    def dense() -> Contender:
        found = entered(functools.partial(F.scaled_dot_product_attention, is_causal=True), causal)
        return found._replace(comparable=False)

    others = {DENSE: dense, FLEX: lambda: entered(_flex(ours.layout, block, tokens))}
    builders = {OURS: lambda: entered(ours)} | {name: others[name] for name in peers}
    report = race(builders, entered(plain).step(), device, rounds)
    passes = "forward + backward" if backward else "forward"
    name = type(pattern).__name__
    title = f"causal {name}, block {block}, {tokens} tokens, {heads} heads of {dim}; {passes}"
    report |= {"title": f"{title}; {str(dtype)[6:]}", "live_blocks": live}
    if DENSE in (results := report["results"]):
        speedup, allowed = results[DENSE]["ms"] / results[OURS]["ms"], causal / live
        report["notes"] = [
            f"{speedup:.1f} times as fast as dense, where its live blocks allow {allowed:.1f}: "
            f"{speedup / allowed:.0%} of that bound"
        ]
    return report
