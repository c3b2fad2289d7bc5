"""Usage: compile_kernels.py ARCHITECTURE [all]. Prints a report on each Triton kernel.

With `all`, on every candidate of the tile tables. It must run outside Triton's interpreter.
"""

import dataclasses
import json
import sys

import torch
import triton

from moe_layers import GLU, Losses, MoE, MoEConfig, Routing, SparseAttention, layouts
from moe_layers.kernels import select
from moe_layers.kernels.ops import experts_check
from moe_layers.kernels.ops import router as router_op
from moe_layers.kernels.ops.accumulation import Accumulator, Buffer
from moe_layers.kernels.triton_backend import attention, combine, experts, router, selected
from moe_layers.kernels.triton_backend.expert_tiles import TMA
from support.triton_targets import TorchOperations, compiling_for

TARGET = MoEConfig(2048, 768, 128, 8, backend="triton")
DEEPSEEK = Routing(score="sigmoid", scale=2.5, groups=8, top_groups=4, balancing_bias=True)
GPT_OSS = GLU(clamp=7, offset=1, sigmoid_slope=1.702)


def like_target(**options):
    return dataclasses.replace(TARGET, **options)


class Fp32Accumulator(Accumulator):
    dtype = torch.float32

    def next_buffer(self):
        return Buffer(torch.empty_like(self.weight, dtype=self.dtype), True)


def step(config, dtype=torch.bfloat16, tokens=32768, tf32=False, accumulate=False, backward=True):
    """Returns torch's own operations."""
    torch.backends.cuda.matmul.allow_tf32 = tf32
    layer = MoE(config, dtype=dtype)
    layer.experts.host_accumulator = Fp32Accumulator if accumulate else None
    x = torch.empty(tokens, config.model_dim, dtype=dtype, requires_grad=True)
    with TorchOperations() as operations, torch.set_grad_enabled(backward):
        results = layer(x)[:2]
        if backward:
            grads = [torch.empty_like(result) for result in results]
            torch.autograd.grad(results, [x, *layer.parameters()], grads, allow_unused=True)
    return operations.found


def self_check(case):
    """What `auto` would run before the first step of that case."""
    asked = []

    def choose(requested, kernel, device, dtype, variant, trial):
        asked.append((kernel, variant))
        return requested

    real, select.choose = select.choose, choose
    case()
    select.choose, meta = real, torch.device("meta")
    reports.clear()
    for kernel, variant in dict.fromkeys(asked):
        if kernel == "router":
            *sizes, rule = variant
            router_op.self_check_results(router, meta, *sizes, router_op.Rule(*rule))
        elif variant:
            sizes = experts_check.Variant(*variant)
            [*experts_check.self_check_results(experts, sizes, meta, torch.bfloat16)]


def exchange():
    """Of tokens, and of their scores and experts."""
    slots = torch.empty(32768, 4, dtype=torch.int32)
    for x in (torch.empty(32768, 2048, dtype=torch.bfloat16), torch.empty(32768, 6)):
        combine.combine(combine.spread(x, slots, slots.numel()), slots)


EXTRAS = {"bias": True, "dropout": 0.1}
CASES = {
    "bf16": lambda: step(TARGET),
    "decoding": lambda: step(TARGET, tokens=8, backward=False),
    "fp16": lambda: step(
        like_target(model_dim=4096, hidden_dim=1024, activation="gelu", **EXTRAS), torch.half
    ),
    "fp32": lambda: step(TARGET, torch.float32),
    "tf32": lambda: step(like_target(activation="squared_relu"), torch.float32, tf32=True),
    "odd": lambda: step(like_target(model_dim=67, hidden_dim=45, activation="geglu", **EXTRAS)),
}
# Between them, these take every tile that can be a default.
MORE_CASES = {
    "deepseek": lambda: step(like_target(routing=DEEPSEEK, glu=GLU(clamp=10))),
    "accumulating": lambda: step(TARGET, accumulate=True),
    "ragged": lambda: step(like_target(model_dim=360, hidden_dim=360, **EXTRAS), accumulate=True),
    "narrow": lambda: step(like_target(model_dim=192, hidden_dim=160)),
    "exchange": exchange,
    "self-check": lambda: self_check(MORE_CASES["accumulating"]),
    "self-check deepseek": lambda: self_check(MORE_CASES["deepseek"]),
}
RARE_CASES = {
    "gpt-oss": lambda: step(MoEConfig(2880, 2880, 32, 4, glu=GPT_OSS, bias=True, backend="triton")),
    "wide router": lambda: step(like_target(num_experts=2048, top_k=3, losses=Losses(z=1))),
    "odd groups": lambda: step(
        like_target(num_experts=60, routing=Routing(groups=6, top_groups=3))
    ),
}


def attend(layout, dtype, dim, width=None, heads=8, extras=False, **options):
    """`extras` are padding and dropout; with a fixed layout, a bias too."""
    torch.backends.cuda.matmul.allow_tf32 = False
    module = SparseAttention(
        layout, heads, 1024, True, dropout=0.1 * extras, backend="triton", device="cpu", **options
    )
    shapes = (heads, dim), (2, dim), (2, width or dim)
    inputs = [torch.empty(2, n, 1024, size, dtype=dtype, requires_grad=True) for n, size in shapes]
    padding = torch.empty(2, 1024, dtype=torch.bool) if extras else None
    bias = torch.empty(1024, 1024) if extras and isinstance(layout, layouts.BigBird) else None
    with TorchOperations() as operations:
        out = module(*inputs, padding, bias=bias)
        torch.autograd.grad(out, inputs, torch.empty_like(out))
    return operations.found


def top_k(block):
    return layouts.TopK(block=block, num_blocks=16)


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WINDOW = layouts.Window(size=300, first_tokens=4)
ATTENTION_CASES = {
    "attention bf16": lambda: attend(layouts.BigBird(block=64), BF16, 128),
    "attention selected": lambda: attend(top_k(128), BF16, 128),
}
MORE_ATTENTION_CASES = {
    "attention small": lambda: attend(layouts.BigBird(), BF16, 64),
    "attention window": lambda: attend(WINDOW, FP16, 64, extras=True, softcap=30),
}
RARE_ATTENTION_CASES = {
    "attention bias": lambda: attend(layouts.BigBird(block=128), FP16, 64, extras=True),
    "attention fp32": lambda: attend(layouts.BigBird(), FP32, 256, extras=True),
    "attention small and wide": lambda: attend(layouts.BigBird(), BF16, 128),
    "attention wide": lambda: attend(layouts.BigBird(block=32), BF16, 256),
    "attention latent": lambda: attend(WINDOW, BF16, 192, 128, heads=2),
    "attention selected small": lambda: attend(top_k(32), FP16, 64, heads=6),
    "attention selected extras": lambda: attend(top_k(64), BF16, 128, extras=True, softcap=30),
    "attention selected latent": lambda: attend(top_k(128), BF16, 192, 128, heads=2),
    "attention selected fp32": lambda: attend(top_k(64), FP32, 256),
}


def with_other_candidates(wanted):
    def choose(problem, candidates, run):
        first = len(reports)
        for candidate in filter(wanted, candidates[1:]):
            run(candidate)
        for report in reports[first:]:
            report["default"] = False
        return candidates[0]

    return choose


if __name__ == "__main__":
    architecture, everything = int(sys.argv[1]), "all" in sys.argv
    cases = CASES | ATTENTION_CASES
    if architecture == 90 or everything:
        cases |= MORE_CASES | MORE_ATTENTION_CASES
    if everything:
        cases |= RARE_CASES | RARE_ATTENTION_CASES
    default_choice, found = experts.choose, {"triton": triton.__version__}
    cases["candidates"] = CASES["bf16"]
    for name, case in cases.items():
        experts.choose = default_choice
        if everything and name not in ("bf16", "deepseek") and "self-check" not in name:
            experts.choose = selected.choose = every = with_other_candidates(lambda _: True)
            attention.run_tuned = lambda *call, choose=every: call[2](choose(*call))
        elif name == "candidates":
            experts.choose = with_other_candidates(lambda tiles: tiles.method == TMA)
        with torch.device("meta"), compiling_for(architecture) as reports:
            found[name] = {"operations": case(), "kernels": reports}
    print(json.dumps(found))
