"""Usage: compile_kernels.py ARCHITECTURE [all]. Prints a report on each Triton kernel.

With `all`, on every candidate of the tile tables. It must run outside Triton's interpreter.
"""

import dataclasses
import json
import sys

import torch
import triton

from moe_layers import GLU, Losses, MoE, MoEConfig, Routing
from moe_layers.kernels import select
from moe_layers.kernels.ops import experts_check
from moe_layers.kernels.ops import router as router_op
from moe_layers.kernels.ops.accumulation import Accumulator, Buffer
from moe_layers.kernels.ops.attention import Upstream
from moe_layers.kernels.ops.attention import Work as Attention
from moe_layers.kernels.plans.schedule import Schedule
from moe_layers.kernels.triton_backend import attention, combine, experts, router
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

# name -> dtype, head_dim, block, with bias, padding and dropout
ATTENTION_CASES = {
    "attention bf16": (torch.bfloat16, 128, 64, False),
    "attention fp16": (torch.float16, 64, 128, True),
    "attention fp32": (torch.float32, 256, 16, True),
    "attention wide": (torch.bfloat16, 256, 32, False),
}


def launch_attention(dtype, dim, block, extras):
    torch.backends.cuda.matmul.allow_tf32 = False
    q, per_query = torch.empty(2, 8, 4096, dim, dtype=dtype), torch.empty(2, 8, 4096)
    options = [
        torch.empty(2, 8, 4096, 4096),
        torch.empty(2, 4096, dtype=torch.bool),
        per_query.int(),
    ]
    work = Attention(
        q, q[:, :2], q[:, :2], *(options if extras else [None] * 3), block, True, 0.1, 0.1 * extras
    )
    plan = Schedule(
        torch.empty(9, 9, dtype=torch.long), torch.empty(9, dtype=torch.int32), 0, None, None
    )
    attention.forward(work, plan, q, per_query)
    for second in (None, q):
        attention.backward(work, plan, Upstream(q, per_query, per_query), q, second)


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
    cases = CASES | {
        name: lambda case=case: launch_attention(*case) for name, case in ATTENTION_CASES.items()
    }
    if architecture == 90 or everything:
        cases |= MORE_CASES | (RARE_CASES if everything else {})
    default_choice, found = experts.choose, {"triton": triton.__version__}
    cases["candidates"] = CASES["bf16"]
    for name, case in cases.items():
        experts.choose = default_choice
        if everything and name not in ("bf16", "deepseek") and "self-check" not in name:
            experts.choose = every = with_other_candidates(lambda _: True)
            attention.run_tuned = lambda *call, choose=every: call[2](choose(*call))
        elif name == "candidates":
            experts.choose = with_other_candidates(lambda tiles: tiles.method == TMA)
        with torch.device("meta"), compiling_for(architecture) as reports:
            found[name] = {"operations": case(), "kernels": reports}
    print(json.dumps(found))
