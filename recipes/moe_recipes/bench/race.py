"""Check that contenders agree, then let them take turns, so that noise slows all alike."""

import contextlib
import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    """Its output and the first input's gradient; without `grad`, a forward pass alone."""

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(grad is not None):
            output, *losses = found if isinstance(found := function(), tuple) else (found,)
        if grad is None:
            return [output]
        seeds = [grad, *map(torch.ones_like, losses)]
        gradients = torch.autograd.grad([output, *losses], inputs, seeds, allow_unused=True)
        return [output.detach(), gradients[0]]

    return step


def disagreement(found: list[Tensor], expected: list[Tensor]) -> float:
    """The relative error that nine rows in ten stay within: at a tie, a token may go elsewhere."""
    worst = 0.0
    for one, other in zip(found, expected, strict=True):
        one, other = (rows.float().reshape(-1, other.shape[-1]) for rows in (one, other))
        errors = (one - other).norm(dim=1) / other.norm(dim=1).mean()
        worst = max(worst, float(errors.nan_to_num(torch.inf).quantile(0.9)))
    return worst


def tolerance(dtype: torch.dtype) -> float:
    """Some peers route in the half dtype too."""
    return 1e-4 if dtype == torch.float32 else 0.1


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
        try:
            found = (contender := build()).step()
            error = disagreement(found, expected) if contender.comparable else 0
            if error > tolerance(expected[0].dtype):
                raise ConfigError(f"{name} is off by {error:.1e}, so timing it would mean nothing")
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
    for _ in range(rounds):
        for name, one in contenders.items():
            times[name].append(1e3 * _seconds(one.step, repeats[name], device))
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
