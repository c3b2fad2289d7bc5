"""Which of the experts' six matmuls are left to torch, and those matmuls, one expert at a time.

Ours gather and finish their rows in the cache, and give a token the same bits in any batch. torch's
may be faster: it has AMX, and a BLAS that was tuned for the processor. Shapes are as in
`kernels/ops/experts.py`.
"""

import enum
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from moe_layers.kernels import select
from moe_layers.kernels.cache import cache_folder
from moe_layers.kernels.cpp_backend.build import find_compiler, library_path
from moe_layers.kernels.ops.accumulation import Buffer
from moe_layers.kernels.ops.experts import Work

FEWEST_PRODUCTS = 1 << 22  # in an expert's matmul; below that, a call of torch's costs too much
_MARGIN = 0.97


class Matmul(enum.IntFlag):
    """Each is named after its result."""

    IN = 1
    OUT = 2
    GRAD_HIDDEN = 4
    GRAD_X = 8
    GRAD_W_IN = 16
    GRAD_W_OUT = 32


NONE, FORWARD = Matmul(0), Matmul.IN | Matmul.OUT
BACKWARD = Matmul.GRAD_HIDDEN | Matmul.GRAD_X | Matmul.GRAD_W_IN | Matmul.GRAD_W_OUT


def left_to_torch(work: Work, among: Matmul, trial: Callable[[Matmul], object]) -> Matmul:
    """What tuning found, or else the default. `trial` runs the pass, and changes nothing."""
    count, width, hidden = work.w_out.shape
    rows = len(work.plan.choices) // count
    if rows * width * hidden < FEWEST_PRODUCTS or rows < 16 or select.checking.get():
        return NONE
    sizes = (width, hidden, 1 + work.gated, 1 << rows.bit_length(), torch.get_num_threads())
    problem = "-".join(map(str, (among.value, str(work.x.dtype)[6:], *sizes)))
    file = _folder(cache_folder()) / f"{problem}.json"
    if _remembered(file) is None and os.environ.get("MOE_LAYERS_TUNE") == "1":
        _tune(file, among, trial)
    if (found := _remembered(file)) is not None:
        return found
    return among & BACKWARD if has_matrix_unit(work.x.dtype) else NONE


@functools.cache
def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype with AMX."""
    flag = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype, "")
    return bool(torch.cpu.get_capabilities().get(flag)) and torch.cpu._init_amx()


@functools.cache
def _folder(cache: Path) -> Path:
    machine = library_path("experts", find_compiler()).name, dict(torch.cpu.get_capabilities())
    digest = hashlib.sha256(json.dumps(machine, sort_keys=True).encode()).hexdigest()
    return cache / f"matmuls-{digest[:20]}"


@functools.cache
def _remembered(file: Path) -> Matmul | None:
    try:
        return Matmul(json.loads(file.read_text())["by_torch"]) & (FORWARD | BACKWARD)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _tune(file: Path, among: Matmul, trial: Callable[[Matmul], object]) -> None:
    def seconds(chosen: Matmul) -> float:
        start = time.perf_counter()
        trial(chosen)
        return time.perf_counter() - start

    best = NONE
    for matmul in among:
        rounds = [(seconds(best), seconds(best | matmul)) for _ in range(4)]
        ours, torchs = map(min, zip(*rounds, strict=True))
        best |= matmul if torchs < _MARGIN * ours else NONE
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps({"by_torch": best}))
    draft.replace(file)
    _remembered.cache_clear()


def _experts(work: Work) -> Iterator[tuple[int, slice, Tensor]]:
    """Each expert with its rows and their tokens."""
    tokens = work.plan.tokens()
    for expert, (first, end) in enumerate(pairwise(work.plan.offsets.tolist())):
        yield expert, slice(first, end), tokens[first:end]


def project(work: Work, per_token: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """`out[row] = per_token[token] @ weights[expert]`"""
    for expert, rows, tokens in _experts(work):
        torch.mm(per_token.index_select(0, tokens), weights[expert], out=out[rows])
    return out


def project_and_combine(work: Work, per_row: Tensor, weights: Tensor, out: Tensor) -> None:
    """`out[token] = the sum of per_row[row] @ weights[expert]`, summed in fp32."""
    total = (
        out.zero_() if out.dtype == torch.float32 else torch.zeros_like(out, dtype=torch.float32)
    )
    for expert, rows, tokens in _experts(work):
        total.index_add_(0, tokens.long(), (per_row[rows].to(out.dtype) @ weights[expert]).float())
    out.copy_(total)


def weight_gradient(work: Work, per_row: Tensor, per_token: Tensor, out: Buffer) -> None:
    """`out.tensor[expert] (+)= per_row[rows].T @ per_token[tokens]`. `out` may be strided."""
    for expert, rows, tokens in _experts(work):
        left, right = per_row[rows].to(per_token.dtype).T, per_token.index_select(0, tokens)
        own = out.tensor[expert]
        if own.dtype == right.dtype:
            own.addmm_(left, right, beta=int(out.add))
        else:
            Buffer(own, out.add).put(left @ right)
