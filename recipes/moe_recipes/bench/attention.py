"""The causal sparse attention, beside dense attention and FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layers import Index, SparseAttention, layouts
from moe_layers.attention.patterns import Layout
from moe_layers.options import ConfigError
from moe_layers.training.indexers import AttachLoss
from moe_recipes.bench.race import OURS, Contender, Report, Save, differentiating, race

DENSE, FLEX = "dense", "FlexAttention"
INDEXER_POOL = 16


def big_bird(block: int) -> Layout:
    """The benchmarks' attention layout: causal BigBird with 2 random blocks."""
    return layouts.BigBird(block=block, num_random_blocks=2, attention="unidirectional")


def layout_named(mode: str, block: int, keys: int | None = None) -> Layout:
    """The layout of `--layout`. With `window`, `topk` and `indexer`, a query sees `keys`."""
    if mode == "window":
        return layouts.Window(size=keys or 1024, block=block)
    if mode in ("topk", "indexer"):
        if (keys := keys or 1024) % block:
            raise ConfigError(f"--keys {keys} is not allowed: use a multiple of --block {block}")
        scorer = "indexer" if mode == "indexer" else "mean_key"
        return layouts.TopK(block=block, num_blocks=keys // block, scorer=scorer)
    if keys:
        raise ConfigError(f"--keys does not apply to --layout {mode}: use window, topk or indexer")
    if mode == "bigbird":
        return big_bird(block)
    return layouts.from_deepspeed({"mode": mode, "block": block})


def _flex(ours: SparseAttention, device: torch.device, grouped: bool) -> Callable[..., Any]:
    """The blocks that need no mask are declared full."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    layout, block, tokens = ours.layout.to(device), ours.block, ours.max_seq_length
    size, first = getattr(ours.pattern, "size", 0), getattr(ours.pattern, "first_tokens", 0)
    full = layout.tril(-1).triu(1 - size // block) if size else layout.tril(-1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & ((query - key < size) | (key < first)) if size else key <= query

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks[None].int().argsort(dim=-1, descending=True, stable=True)
        return blocks[None].sum(-1).int(), order.int()

    mask = BlockMask.from_kv_blocks(
        *listed(layout & ~full), *listed(full), BLOCK_SIZE=block,
        mask_mod=sees, seq_lengths=(tokens, tokens),
    )  # fmt: skip
    # On a GPU its tiles must divide the block, and the default ones are 128 wide. Backward
    # ignores smaller ones in `kernel_options`, and gets them from autotuning alone.
    small = layout.is_cuda and block < 128
    mode = "max-autotune-no-cudagraphs" if small else None
    tiles: Any = {"fwd_BLOCK_M": block, "fwd_BLOCK_N": block} if small else None
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
    return functools.partial(compiled, block_mask=mask, kernel_options=tiles, enable_gqa=grouped)


def _with_an_index(ours: SparseAttention) -> Callable[..., Any]:
    """The sparse stage with its loss. Some of q and k stand in for an indexer's projections."""
    if getattr(ours.pattern, "scorer", None) != "indexer":
        return ours

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index = Index(q[:, : k.shape[1]], k[:, :1], INDEXER_POOL)
        out, loss, _ = ours.train(torch.is_grad_enabled())(q, k, v, index=index)
        return out if loss is None else AttachLoss.apply(out, loss, lambda one: one)

    return attend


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
    key_heads: int | None = None,
) -> Report:
    """Time our attention and the peers, on one sequence.

    Args:
        pattern: The attention layout.
        shape: Heads, tokens and head_dim.
        dtype: Of the queries, keys and values.
        device: Where all run.
        rounds: As in `race`, like `cuda_graph` and `save`.
        backward: Whether a step includes the backward pass.
        peers: `DENSE`, `FLEX` or both. `FLEX` has no lists for each token, so `TopK` leaves it out.
        backend: Ours.
        key_heads: The key-value heads; by default as many as the heads.

    Returns:
        The report of `race`, with "live_blocks" for each head, and "notes".
    """
    (heads, tokens, dim), block = shape, pattern.block
    torch.manual_seed(0)
    counts = (heads, key_heads or heads, key_heads or heads, heads)
    *inputs, grad = (torch.randn(1, n, tokens, dim, dtype=dtype, device=device) for n in counts)
    grouped, chooses = counts[1] != heads, isinstance(pattern, layouts.TopK)
    inputs = [tensor.requires_grad_(backward) for tensor in inputs]
    ours, plain = (
        SparseAttention(pattern, heads, tokens, causal=True, backend=name, device=device)
        for name in (backend, "torch")
    )
    blocks = ours.layout.shape[-1]
    live, causal = int(ours.layout.sum()) / len(ours.layout), blocks * (blocks + 1) / 2
    if isinstance(pattern, layouts.TopK):
        live = sum(min(row + 1, pattern.num_blocks) for row in range(blocks))
    per_block = (14 if backward else 4) * heads * block * block * dim

    def entered(attend: Callable[..., Any], count: float = live) -> Contender:
        step = differentiating(lambda: attend(*inputs), inputs, grad if backward else None)
        return Contender(step, count * per_block)

    def dense() -> Contender:
        attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=grouped)
        return entered(functools.partial(attend, is_causal=True), causal)._replace(comparable=False)

    others = {DENSE: dense, FLEX: lambda: entered(_flex(ours, device, grouped))}
    builders = {OURS: lambda: entered(_with_an_index(ours))}
    builders |= {name: others[name] for name in peers if name == DENSE or not chooses}
    passes = "forward + backward" if backward else "forward"
    name = type(pattern).__name__
    name += f" with an indexer that pools {INDEXER_POOL}" * (
        getattr(pattern, "scorer", "") == "indexer"
    )
    of_heads = f"{heads} heads of {dim}" + f" over {key_heads}" * grouped
    title = f"causal {name}, block {block}, {tokens} tokens, {of_heads}; {passes}"
    heading = {"title": f"{title}; {str(dtype)[6:]}", "live_blocks": live}
    expected = entered(_with_an_index(plain)).step()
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
