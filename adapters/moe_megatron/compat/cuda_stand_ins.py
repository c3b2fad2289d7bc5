"""What Megatron asks of CUDA, answered with the CPU. These patch torch, before Megatron loads."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from moe_megatron.compat.registry import When, cure

_FACTORIES = """
    arange as_tensor empty empty_like eye full full_like linspace ones ones_like rand randint randn
    tensor zeros zeros_like
    """


def _replace(owner: Any, **members: Any) -> None:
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


@cure(When.ON_CPU)
def cuda_device() -> None:
    """`current_device()`, `device="cuda"`, `.cuda()` and pinned memory all give the CPU."""
    import torch._dynamo  # it makes tables of torch's functions, and must see the real ones

    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES.split()})
    _replace(torch.Tensor, cuda=_itself, pin_memory=_itself, to=_on_cpu(torch.Tensor.to))
    _replace(torch.nn.Module, cuda=_itself)
    _replace(torch.cuda, current_device=lambda: "cpu", set_device=_nothing)


@cure(When.ON_CPU)
def cuda_tensor_types() -> None:
    """The optimizers accept a parameter only if its type is named like a CUDA tensor's."""
    plain = torch.Tensor.type

    def type_name(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        found = plain(self, *arguments, **options)
        if isinstance(found, str) and _called_from("megatron."):
            return found.replace("torch.", "torch.cuda.")
        return found

    _replace(torch.Tensor, type=type_name)


class _Stream:
    """Also stands for an event. On the CPU all work is done by the time a call returns."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing
    record_event = _itself

    def query(self) -> bool:
        return True


@cure(When.ON_CPU)
def cuda_streams() -> None:
    _replace(
        torch.cuda,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
    )
    _replace(torch.Tensor, record_stream=_nothing)


@cure(When.ON_CPU)
def cuda_random_state() -> None:
    """Megatron's tracker of random states drives the CPU's generator instead."""
    generator = torch.default_generator
    stand_ins = {
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "manual_seed": generator.manual_seed,
    }
    _replace(torch.cuda, **stand_ins)
    _replace(torch.cuda.random, **stand_ins)


@cure(When.FOR_SCRIPT_ON_CPU)
def cuda_presence() -> None:
    """`megatron.training` insists on a GPU. Everyone else still hears that there is none."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # asserted under tensor parallelism
    card = SimpleNamespace(name="cpu", major=8, minor=0, total_memory=0)
    _replace(
        torch.cuda,
        is_available=lambda: _called_from("megatron.training.initialize"),
        device_count=lambda: int(_called_from("megatron.training")),
        get_device_properties=lambda *_: card,
    )
