"""Check that contenders agree, then let them take turns, so that noise slows all alike."""

import contextlib
import ctypes
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend import memory
from moe_layers.options import ConfigError

OURS, BOUND = "moe-layers", "bound"
Step = Callable[[], list[Tensor]]
# A round repeats a short step for this long, so that one wake-up of a thread does not decide it.
_SHORTEST_ROUND = 0.02


class Contender(NamedTuple):
    step: Step
    flops: float
    comparable: bool = True  # whether it computes what ours does


def differentiating(
    function: Callable[..., Any], inputs: list[Tensor], grad: Tensor | None
) -> Step:
    """Its output and all gradients; without `grad`, a forward pass alone."""

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(grad is not None):
            output, *losses = found if isinstance(found := function(), tuple) else (found,)
        if grad is None:
            return [output]
        seeds = [grad, *map(torch.ones_like, losses)]
        gradients = torch.autograd.grad([output, *losses], inputs, seeds, allow_unused=True)
        return [output.detach(), *(one for one in gradients if one is not None)]

    return step


def _row_errors(found: Tensor, expected: Tensor, output: Tensor) -> Tensor:
    """Relative to the row, or to the usual row if that is larger."""
    found, expected = (rows.float().reshape(-1, expected.shape[-1]) for rows in (found, expected))
    sizes, of_output = expected.norm(dim=1), output.float().norm(dim=-1).mean()
    # A gradient that is zero in theory holds only rounding noise.
    usual = sizes.mean() if sizes.max() > 0.02 * of_output else of_output
    return ((found - expected).norm(dim=1) / sizes.clamp(min=usual)).nan_to_num(torch.inf)


def check_agreement(name: str, found: list[Tensor], expected: list[Tensor]) -> None:
    """Ours must agree in every row of every result.

    A peer has other parameters, and may route in half precision and so send some tokens elsewhere:
    nine rows in ten of its output and of its input's gradient must agree, and all be finite.
    """
    exact = expected[0].dtype == torch.float32
    if name == OURS:
        pairs, share, allowed = zip(found, expected, strict=True), 1.0, 1e-4 if exact else 0.04
    else:
        pairs, share, allowed = zip(found[:2], expected, strict=False), 0.9, 1e-4 if exact else 0.1
    for number, (one, other) in enumerate(pairs):
        errors = _row_errors(one, other, expected[0]).sort().values
        error = errors[math.ceil(share * len(errors)) - 1] if one.isfinite().all() else math.inf
        if error > allowed:
            what = f"gradient {number}" if number else "its output"
            raise ConfigError(
                f"{name} is off by {error:.1e} in {what}, so timing it would mean nothing"
            )


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def _seconds(step: Step, repeats: int, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def _peak_mib(step: Step, device: torch.device) -> float | None:
    """Above what is held between steps. None where the system does not say."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        idle = torch.cuda.memory_allocated(device)
        step()
        return (torch.cuda.max_memory_allocated(device) - idle) / 2**20

    def kibibytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    with contextlib.suppress(AttributeError, IndexError, OSError):
        memory.release()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        idle = kibibytes("VmRSS")
        step()
        return (kibibytes("VmHWM") - idle) / 2**10
    return None


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} with {vectors}, {torch.get_num_threads()} threads"


def race(
    builders: dict[str, Callable[[], Contender]],
    expected: list[Tensor],
    device: torch.device,
    rounds: int,
) -> dict[str, Any]:
    """A peer that fails, or that disagrees, is left out and named. If ours does, all stops."""
    contenders, left_out = {}, {}
    for name, build in builders.items():
        print(f"checking {name}", file=sys.stderr, flush=True)
        try:
            found = (contender := build()).step()
            if contender.comparable:
                check_agreement(name, found, expected)
            contenders[name] = contender
        except Exception as error:
            if name in (OURS, BOUND):
                raise
            missing = isinstance(error, ModuleNotFoundError)
            first_line = str(error).strip().partition("\n")[0][:160]
            left_out[name] = first_line if missing else f"{type(error).__name__}: {first_line}"
    repeats = {
        name: min(int(_SHORTEST_ROUND / _seconds(one.step, 1, device)) + 1, 200)
        for name, one in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", end="\r", file=sys.stderr, flush=True)
        for name, one in contenders.items():
            times[name].append(1e3 * _seconds(one.step, repeats[name], device))
    print(file=sys.stderr)
    results = {
        name: {
            "ms": (median := statistics.median(times[name])),
            "range_ms": [min(times[name]), max(times[name])],
            "tflops": one.flops / median / 1e9,
            "peak_mib": _peak_mib(one.step, device),
        }
        for name, one in contenders.items()
    }
    return {"torch": torch.__version__, "hardware": hardware(device)} | {
        "results": results,
        "left_out": left_out,
    }


def table(report: dict[str, Any]) -> str:
    results = report["results"]
    lines = [
        f"{report['title']}; torch {report['torch']}, {report['hardware']}",
        f"{'':<26}{'median ms':>10}{'range':>18}{'x ours':>8}{'TFLOP/s':>9}{'peak MiB':>10}",
    ]
    for name, one in results.items():
        spread = "-".join(f"{value:.4g}" for value in one["range_ms"])
        memory = "" if one["peak_mib"] is None else f"{one['peak_mib']:.0f}"
        ratio = one["ms"] / results[OURS]["ms"]
        lines.append(
            f"{name:<26}{one['ms']:>10.4g}{spread:>18}{ratio:>8.2f}{one['tflops']:>9.3g}{memory:>10}"
        )
    lines += [f"{name:<26}left out: {reason}" for name, reason in report["left_out"].items()]
    return "\n".join([*lines, *report.get("notes", ())])
