"""Fill Triton's cache with every candidate that a benchmark may launch, compiling in parallel.

It takes the arguments of `moe-layers bench`. The step runs on the meta device, so it needs no GPU
memory, and a faulty kernel is never launched. Without a GPU, it compiles for an H100.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moe_layers import MoE, MoEConfig, SparseAttention
from moe_layers.kernels.triton_backend import tuning
from moe_recipes.bench import attention, command
from moe_recipes.bench.race import differentiating

_THREADS = 8


class _RealOps(TorchDispatchMode):
    """On the meta device, our custom ops would only work out their results' shapes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "moe_layers":
            return op(*args, **(kwargs or {}))
        with self:
            keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
            return op.redispatch(keys, *args, **(kwargs or {}))


def _step(args: argparse.Namespace) -> None:
    factory: dict[str, Any] = {"device": "meta", "dtype": getattr(torch, args.dtype)}
    module: torch.nn.Module
    if args.kind == "layer":
        sizes = (args.model_dim, args.hidden_dim, args.experts, args.top_k)
        module = MoE(MoEConfig(*sizes, backend="triton"), **factory).train(not args.forward_only)
        inputs = [torch.empty(1, args.tokens, args.model_dim, **factory, requires_grad=True)]
    else:
        layout = attention.layout_named(args.layout, args.block, args.keys)
        module = SparseAttention(layout, args.heads, args.tokens, causal=True, backend="triton")
        inputs = [
            torch.empty(1, heads, args.tokens, args.head_dim, **factory, requires_grad=True)
            for heads in (args.heads, *[args.key_heads or args.heads] * 2)
        ]

    def forward() -> Any:
        return module(*inputs)[:2] if args.kind == "layer" else module(*inputs)

    grad = None if args.forward_only else torch.empty_like(inputs[0])
    with _RealOps():
        differentiating(forward, [*inputs, *module.parameters()], grad)()


def _run_every_candidate(problem: Any, candidates: Any, run: Any) -> None:
    for candidate in candidates:
        run(candidate)


def main() -> None:
    """Compile, and print how many kernels there were."""
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_parser(parser.add_subparsers(required=True))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        h100 = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(h100)
    # For this process, which does nothing else: a launch only compiles, and tuning only launches.
    launch = JITFunction.run
    JITFunction.run = lambda *words, warmup, **options: launch(*words, warmup=True, **options)
    tuning._tune, os.environ[tuning.SWITCH] = _run_every_candidate, "1"
    with (
        ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool,
        triton.AsyncCompileMode(pool) as compiling,
    ):
        _step(args)
    if not compiling.raw_futures:
        sys.exit("the step launched no Triton kernel")
    print(f"{len(compiling.raw_futures)} kernels")


if __name__ == "__main__":
    main()
