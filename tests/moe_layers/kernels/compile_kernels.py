"""Usage: compile_kernels.py ARCHITECTURE [all]. Prints a report on each Triton kernel.

With `all`, on every candidate of the tile tables. It must run outside Triton's interpreter.
"""

import json
import sys

import torch

from moe_layers.kernels.ops.attention import Upstream
from moe_layers.kernels.ops.attention import Work as Attention
from moe_layers.kernels.ops.experts import Wanted, Work
from moe_layers.kernels.plans.experts import Plan, sort_choices
from moe_layers.kernels.plans.schedule import Schedule
from moe_layers.kernels.triton_backend import attention, experts, router
from support.triton_targets import compiling_for

# name -> dtype, model_dim, hidden_dim, function, gated, bias and dropout, TF32 allowed
CASES = {
    "bf16": (torch.bfloat16, 4096, 768, "silu", True, False, False),
    "fp16": (torch.float16, 4096, 1024, "gelu", False, True, False),
    "fp32": (torch.float32, 4096, 768, "silu", True, False, False),
    "tf32": (torch.float32, 4096, 768, "squared_relu", False, False, True),
    "decoding": (torch.bfloat16, 4096, 768, "silu", True, False, False, 8),
    "odd": (torch.bfloat16, 67, 45, "gelu_tanh", True, True, False),
}


def launch_all(dtype, width, hidden, function, gated, extras, tf32, tokens=600_000):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    count, projected = 64, hidden * (1 + gated)
    choices, offsets = sort_choices(torch.empty(tokens, 2, dtype=torch.long), count)
    plan = Plan.of(choices, offsets, tokens, 2)
    work = Work(
        torch.empty(tokens, width, dtype=dtype), torch.empty(2 * tokens),
        torch.empty(count, projected, width, dtype=dtype),
        torch.empty(count, projected, dtype=dtype) if extras else None,
        torch.empty(count, width, hidden, dtype=dtype),
        plan, choices if extras else None, function, gated, 0.1 * extras,
    )  # fmt: skip
    y, pre = experts.forward(work, True)
    if tokens > 100:
        experts.backward(work, pre, y, Wanted(True, True, extras, True))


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


def launch_router(count, k):
    padding = torch.empty(4096, dtype=torch.bool)
    probs, chosen, scores, _ = router.forward(torch.empty(4096, count), padding, k, True)
    router.backward(probs, chosen, probs, scores, True)


def run_every_candidate(problem, candidates, run):
    results = [run(tiles) for tiles in candidates]
    for report in reports[len(reports) - len(candidates) + 1 :]:
        report["default"] = False
    return results[0]


if __name__ == "__main__":
    found, cases = {}, [(launch_all, CASES), (launch_attention, ATTENTION_CASES)]
    cases.append((launch_router, {"router": (128, 8)}))
    if "all" in sys.argv:
        experts.run_tuned = attention.run_tuned = run_every_candidate
        narrow = (torch.bfloat16, 192, 96, "silu", True, False, False)
        cases += [(launch_all, {"narrow": narrow}), (launch_router, {"wide router": (2048, 3)})]
    for launch, of_kind in cases:
        for name, case in of_kind.items():
            with torch.device("meta"), compiling_for(int(sys.argv[1])) as reports:
                launch(*case)
            found[name] = reports
    print(json.dumps(found))
