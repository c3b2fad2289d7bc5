"""What Megatron asks of CUDA, answered with the CPU.

They change Megatron's view of torch (see `torch_view.py`). The exceptions are tensors' methods,
which no view can hold, and the three calls with which a program selects and awaits its GPU. Those
change for the whole process, and only where they would raise for lack of CUDA.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from moe_layers.compat.imports import overlay
from moe_layers.compat.registry import patches_of
from moe_megatron.compat.torch_view import TORCH, change

PATCHES = patches_of("megatron")

_FACTORIES = """
    arange as_tensor empty empty_like eye full full_like linspace ones ones_like rand randint randn
    tensor zeros zeros_like
    """


def _replace_for_everyone(owner: Any, **members: Any) -> None:
    import torch._dynamo  # noqa: F401 - it makes tables of torch's functions, and needs the real ones

    for name, member in members.items():
        setattr(owner, name, member)


def _called_from(package: str) -> bool:
    """Whether the caller of the calling function is in `package`."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith(package))


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*arguments: Any, **options: Any) -> Any:
        if _is_cuda(options.get("device")):
            options["device"] = "cpu"
        options.pop("pin_memory", None)
        return function(*("cpu" if _is_cuda(value) else value for value in arguments), **options)

    return redirected


def _itself(self: Any, *_: Any, **__: Any) -> Any:
    return self


def _nothing(*_: Any, **__: Any) -> None:
    return None


@PATCHES.permanent()
def cuda_device() -> None:
    """`current_device()`, `device="cuda"`, `.cuda()` and pinned memory all give the CPU."""
    change(TORCH, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES.split()})
    memory = overlay(torch.accelerator.memory, empty_host_cache=_nothing)
    change(TORCH, accelerator=overlay(torch.accelerator, memory=memory))
    to = _on_cpu(torch.Tensor.to)
    _replace_for_everyone(torch.Tensor, cuda=_itself, pin_memory=_itself, to=to)
    # A function of its own: torch.compile refuses one that stands under two of torch's names.
    _replace_for_everyone(torch.cuda, current_device=lambda: "cpu", set_device=lambda device: None)


@PATCHES.permanent()
def cuda_tensor_types() -> None:
    """The optimizers accept a parameter only if its type is named like a CUDA tensor's."""
    plain = torch.Tensor.type

    def type_name(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        found = plain(self, *arguments, **options)
        if isinstance(found, str) and _called_from("megatron."):
            return found.replace("torch.", "torch.cuda.")
        return found

    _replace_for_everyone(torch.Tensor, type=type_name)


class _Stream:
    """Also stands for an event. On the CPU all work is done by the time a call returns."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing
    record_event = _itself

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


@PATCHES.permanent()
def cuda_streams() -> None:
    """Streams, events and profiler ranges do nothing, and no CUDA graph is ever being captured."""
    change(
        TORCH.cuda,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        nvtx=overlay(
            torch.cuda.nvtx,
            range_push=_nothing,
            range_pop=_nothing,
            range=lambda *_, **__: contextlib.nullcontext(),
        ),
    )
    _replace_for_everyone(torch.cuda, synchronize=_nothing)
    _replace_for_everyone(torch.Tensor, record_stream=_nothing)


@PATCHES.permanent()
def cuda_random_state() -> None:
    """Megatron's RNG tracker drives the CPU's generator instead."""
    generator = torch.default_generator
    stand_ins = {
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "manual_seed": generator.manual_seed,
    }
    change(TORCH.cuda, **stand_ins)
    change(TORCH.cuda.random, **stand_ins)

    def fork_rng(devices: Any = None, *arguments: Any, **options: Any) -> Any:
        return torch.random.fork_rng([], *arguments, **options)

    change(TORCH, random=overlay(torch.random, fork_rng=fork_rng))


@PATCHES.permanent()
def cuda_presence() -> None:
    """`megatron.training` insists on a GPU. The rest of Megatron still hears that there is none."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # asserted under tensor parallelism
    card = SimpleNamespace(name="cpu", major=8, minor=0, total_memory=0)
    change(
        TORCH.cuda,
        is_available=lambda: _called_from("megatron.training.initialize"),
        device_count=lambda: int(_called_from("megatron.training")),
        get_device_properties=lambda *_: card,
        get_device_capability=lambda *_: (card.major, card.minor),
        get_device_name=lambda *_: card.name,
    )
