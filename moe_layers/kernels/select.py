"""Pick a back end: load it, check it once against `torch`, and fall back if `auto` allows."""

import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moe_layers.kernels.precision import no_autocast
from moe_layers.options import BackendError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FASTEST = {"cuda": "triton", "cpu": "cpp"}
# Wide enough for TF32 and for the rounding of the half types; a faulty kernel is off by far more.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Runs a back end on a fixed problem, forward and backward, and returns every result.
Trial = Callable[[ModuleType], Sequence[Tensor]]

Function = TypeVar("Function", bound=Callable[..., object])

_chosen: dict[Hashable, str] = {}
_warned: set[str] = set()
failures: dict[tuple[str, str], str] = {}  # why `auto` fell back, by back end and kernel
checking = ContextVar("checking", default=False)  # whether a self-check is running


def outside_compiled_graphs(function: Function) -> Function:
    """`torch.compile` must run the choice of a back end, not trace it with fake tensors.

    This is `torch.compiler.assume_constant_result` without its import of the whole compiler. The
    graph is specialised on the numbers among the arguments, as the kernels are.
    """
    vars(function)["_dynamo_marked_constant"] = True

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            numbers = (int, float)
            arguments = (*[guard_scalar(a) if isinstance(a, numbers) else a for a in arguments],)
        return function(*arguments)

    return cast(Function, call)


def load(backend: str, kernel: str) -> ModuleType:
    """The module that implements `kernel` in `backend`."""
    try:
        return importlib.import_module(f"moe_layers.kernels.{backend}_backend.{kernel}")
    except ImportError as error:
        raise BackendError(f"{error}: install it with `pip install {backend}`") from error


def choose(
    requested: str,
    kernel: str,
    device: torch.device,
    dtype: torch.dtype,
    variant: Hashable,
    trial: Trial,
) -> str:
    """The back end to use. `variant` tells apart calls that run different code."""
    key = (requested, kernel, device, dtype, variant)
    if key not in _chosen:
        _chosen[key] = _first_choice(requested, kernel, device, dtype, trial)
    return _chosen[key]


def _first_choice(
    requested: str, kernel: str, device: torch.device, dtype: torch.dtype, trial: Trial
) -> str:
    backend = requested
    if requested == "auto":
        backend = _FASTEST.get(device.type, "torch") if dtype in _TOLERANCE else "torch"
    if backend == "torch" or device.type == "meta":
        return backend
    try:
        if dtype not in _TOLERANCE:
            raise BackendError(f"it has no {dtype} kernels: use backend='torch' or 'auto'")
        module = load(backend, kernel)
        module.prepare(device)
        if requested == "auto":
            reference = load("torch", kernel)
            copy_context().run(_compare, trial, module, reference, device, _TOLERANCE[dtype])
    except torch.OutOfMemoryError:
        raise  # says nothing about the back end, and must not condemn it for the whole run
    except Exception as error:
        if requested != "auto":
            raise BackendError(f"backend={backend!r} cannot run: {error}") from error
        failures[backend, kernel] = str(error)
        if backend not in _warned:
            _warned.add(backend)
            warnings.warn(
                f"moe-layers: using the slower 'torch' back end, because {backend!r} cannot run: "
                f"{error}",
                RuntimeWarning,
                stacklevel=1,
            )
        return "torch"
    return backend


def _compare(
    trial: Trial, module: ModuleType, reference: ModuleType, device: torch.device, tolerance: float
) -> None:
    checking.set(True)
    # No autograd here: a surrounding activation checkpoint would count what the trial saved.
    # A caller's `torch.func` transform would hide the storage, and so condemn the back end.
    with torch.no_grad(), no_autocast(device), torch._C._DisableFuncTorch():
        for found, expected in zip(trial(module), trial(reference), strict=True):
            error = (found.float() - expected.float()).norm()
            scale = expected.float().norm()
            if not error <= tolerance * scale:
                raise BackendError(
                    f"its self-check is off by {error / scale:.2g} from PyTorch's result in "
                    f"{expected.dtype}; please report this, with your device and versions"
                )
