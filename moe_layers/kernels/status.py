"""The state of each op in each back end on this machine."""

import subprocess
import tempfile
import warnings

import torch

from moe_layers.kernels import select
from moe_layers.kernels.cpp_backend import build as cpp
from moe_layers.kernels.ops import combine, experts_check, router
from moe_layers.kernels.ops.attention import check as attention
from moe_layers.kernels.ops.experts_check import Variant
from moe_layers.kernels.select import BackendError

OPS = {
    "experts": ("triton", "cpp", "torch"),
    "attention": ("triton", "cpp", "torch"),
    "selected": ("triton", "cpp", "torch"),
    "combine": ("triton", "cpp", "torch"),
    "router": ("triton", "torch"),
}
BUILT, BUILDABLE, UNAVAILABLE = "built", "can be built", "unavailable"


def compiler() -> str:
    try:
        command = [*cpp.find_compiler(), "--version"]
    except BackendError as error:
        return str(error)
    output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return output.stdout.partition("\n")[0] or f"{command[0]} does not tell its version"


def _check(op: str, backend: str, device: torch.device) -> None:
    """Builds the op and compares it with PyTorch, as its first use would."""
    dtype = torch.bfloat16 if backend == "triton" else torch.float32
    with warnings.catch_warnings(action="ignore"):
        if op == "experts":
            experts_check.choose_backend("auto", device, dtype, *Variant(256, 256, 4, 2, "swiglu"))
        elif op in ("attention", "selected"):
            attention.choose_backend(
                "auto", device, dtype, *attention.Variant(op, 64, 64, 64, True)
            )
        elif op == "combine":
            combine.choose_backend("auto", device, dtype, 256, 2)
        else:
            router.is_available("auto", device, 8, False, False, *router.Rule(2, "softmax", True))
    if reason := select.failures.get((backend, op)):
        raise BackendError(reason)


def _cpp(op: str, build: bool) -> tuple[str, str]:
    library = cpp.library_path(op, cpp.find_compiler())
    if build or cpp.is_whole(library):
        _check(op, "cpp", torch.device("cpu"))
        if build and op == "experts":
            cpp.has_bf16_library(op)
            cpp.load_library("decoding")
        return BUILT, f"and equal to PyTorch, in {library}"
    cpp.try_compiler()
    try:
        nearest = next(folder for folder in library.parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise BackendError(
            f"{error}: set MOE_LAYERS_CACHE to a folder where you may write"
        ) from None
    return BUILDABLE, "on first use, or now with --build"


def _triton(op: str, build: bool) -> tuple[str, str]:
    if not torch.cuda.is_available():
        remedy = "check the driver" if torch.version.cuda else "that needs a CUDA build of torch"
        raise BackendError(f"torch finds no GPU; if there is one, {remedy}")
    select.load("triton", op)
    if not build:
        return BUILDABLE, "on first use, for each shape; --build tries it now"
    _check(op, "triton", torch.device("cuda", torch.cuda.current_device()))
    return BUILT, "and equal to PyTorch; other shapes are built on first use"


def of_backends(op: str, build: bool) -> dict[str, dict[str, str]]:
    found = {}
    for backend in OPS[op]:
        try:
            probe = {"cpp": _cpp, "triton": _triton}.get(backend)
            state, detail = probe(op, build) if probe else (BUILT, "it is PyTorch's own ops")
        except BackendError as error:
            state, detail = UNAVAILABLE, str(error)
        found[backend] = {"state": state, "detail": detail}
    return found
