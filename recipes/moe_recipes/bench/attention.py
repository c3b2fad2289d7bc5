"""The causal sparse attention, beside dense attention and FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers import SparseAttention, layouts
from moe_layers.attention.patterns import Layout
from moe_recipes.bench.race import OURS, Contender, Report, Save, differentiating, race

DENSE, FLEX = "dense", "FlexAttention"


def big_bird(block: int) -> Layout:
    """The benchmarks' attention layout: causal BigBird with 2 random blocks."""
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
    # On a GPU its tiles must divide the block, and the default ones are 128 wide. Backward
    # ignores smaller ones in `kernel_options`, and gets them from autotuning alone.
    small = layout.is_cuda and block < 128
    mode = "max-autotune-no-cudagraphs" if small else None
    tiles: Any = {"fwd_BLOCK_M": block, "fwd_BLOCK_N": block} if small else None
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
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
    cuda_graph: bool = False,
    save: Save | None = None,
) -> Report:
    """Time our attention and the peers, on one sequence.

    Args:
        pattern: The attention layout.
        shape: Heads, tokens and head_dim.
        dtype: Of the queries, keys and values.
        device: Where all run.
        rounds: As in `race`, like `cuda_graph` and `save`.
        backward: Whether a step includes the backward pass.
        peers: `DENSE`, `FLEX` or both.
        backend: Ours.

    Returns:
        The report of `race`, with "live_blocks" for each head, and "notes".
    """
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
    passes = "forward + backward" if backward else "forward"
    name = type(pattern).__name__
    title = f"causal {name}, block {block}, {tokens} tokens, {heads} heads of {dim}; {passes}"
    heading = {"title": f"{title}; {str(dtype)[6:]}", "live_blocks": live}
    expected = entered(plain).step()
    report = race(
        builders, expected, device, rounds, heading=heading, cuda_graph=cuda_graph, save=save
    )
    if DENSE in (results := report["results"]):
        speedup, allowed = results[DENSE]["ms"] / results[OURS]["ms"], causal / live
        report["notes"] = [
            f"{speedup:.1f} times as fast as dense, where its live blocks allow {allowed:.1f}: "
            f"{speedup / allowed:.0%} of that bound"
        ]
    return report
