"""The time and peak memory of one step, launched eagerly or replayed from a CUDA graph."""

import contextlib
import ctypes
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from moe_layers.kernels.cpp_backend import memory

Step = Callable[[], list[Tensor]]


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def seconds(step: Step, repeats: int, device: torch.device) -> float:
    """The mean wall-clock time of `repeats` calls, with the device synchronized around them."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def peak_mib(step: Step, device: torch.device) -> float | None:
    """The peak memory of one call, above what is held between calls. None if it is not known."""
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
    """The GPU's name, or the CPU's vector instructions and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} with {vectors}, {torch.get_num_threads()} threads"


def captured(step: Step) -> Step:
    """`step` captured in a CUDA graph. Each call replays it, and returns the same tensors."""
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    # This also restores the current stream, which `torch.cuda.graph` does not after an error.
    with torch.cuda.stream(stream):
        step()  # libraries make their workspaces for each stream, which a capture forbids
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = step()
    for result in results:
        result.fill_(torch.nan)  # so that only a replay can make them right

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay
