"""Prints a report on each of the experts' kernels. It must run outside Triton's interpreter."""

import json
import sys

import torch

from moe_layers.kernels.experts import Wanted, Work
from moe_layers.kernels.triton_backend import experts
from moe_layers.routing.plan import Plan, sort_choices
from support.triton_targets import compiling_for

# name -> dtype, model_dim, hidden_dim, function, gated, bias and dropout, TF32 allowed
CASES = {
    "bf16": (torch.bfloat16, 4096, 768, "silu", True, False, False),
    "fp16": (torch.float16, 4096, 1024, "gelu", False, True, False),
    "fp32": (torch.float32, 4096, 768, "silu", True, False, False),
    "tf32": (torch.float32, 4096, 768, "squared_relu", False, False, True),
    "odd": (torch.bfloat16, 67, 45, "gelu_tanh", True, True, False),
}


def launch_all(dtype, width, hidden, function, gated, extras, tf32):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    tokens, count, projected = 600_000, 64, hidden * (1 + gated)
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
    experts.backward(work, pre, y, Wanted(True, True, extras, True))


if __name__ == "__main__":
    found = {}
    for name, case in CASES.items():
        with torch.device("meta"), compiling_for(int(sys.argv[1])) as found[name]:
            launch_all(*case)
    print(json.dumps(found))
