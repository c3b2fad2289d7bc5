"""Autotuning: which of a kernel's few candidate configurations to launch.

It is the first, unless the cache on disk names another for this GPU and problem. Timing happens
only with MOE_LAYERS_TUNE=1, because another tile may round differently, and a run should be
deterministic. The token count is no part of the cache's key.
"""

import functools
import hashlib
import json
import os
import timeit
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
import triton.testing
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from moe_layers.kernels import select
from moe_layers.kernels.cache import cache_folder
from moe_layers.kernels.triton_backend import launch

SWITCH = "MOE_LAYERS_TUNE"
MOST_CANDIDATES = 6
# Of a row's norm: four roundings of bf16. A faulty kernel is off by far more.
_TOLERANCE = 2**-5
Problem = tuple[Any, ...]
Candidate = TypeVar("Candidate", bound=tuple[Any, ...])
Result = TypeVar("Result")


def run_tuned(
    problem: Problem, candidates: Sequence[Candidate], run: Callable[[Candidate], Result]
) -> Result:
    """Run the fastest candidate that is known to be right.

    Args:
        problem: The cache's key: the kernel's name, and whatever decides its speed.
        candidates: Named tuples of ints, bools and strings. The first is the default.
        run: Computes with one candidate, and returns every tensor that it wrote, in shapes that
            do not depend on the candidate. Tuning calls it many times, so it must overwrite its
            results, not add to them. If it returns no tensor, the default stays.

    Returns:
        What `run` returns.
    """
    return run(choose(problem, candidates, run))


def choose(
    problem: Problem, candidates: Sequence[Candidate], run: Callable[[Candidate], Any]
) -> Candidate:
    """The candidate that `run_tuned` would run. `run` is called only while tuning.

    A kernel that accumulates into a buffer passes a `run` that writes to a scratch one.
    """
    if len(candidates) == 1:
        return candidates[0]
    gpu = launch.card_name()
    if os.environ.get(SWITCH) == "1" and _remembered(gpu, problem) is None and _may_time():
        _tune(problem, candidates[:MOST_CANDIDATES], run)
    winner = _remembered(gpu, problem)
    return next((one for one in candidates if one == winner), candidates[0])


def milliseconds(run: Callable[[], Any]) -> float:
    """The median time of `run` on the GPU, or that of one call in the interpreter."""
    if launch.INTERPRETED:
        return 1e3 * timeit.timeit(run, number=1)
    return float(triton.testing.do_bench(run, warmup=10, rep=60, return_mode="median"))


def _may_time() -> bool:
    """Not while a CUDA graph is captured, and not on the self-check's few tokens."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not capturing and not select.checking.get()


class _PoisonedAllocations(TorchFunctionMode):
    """The allocator would hand a candidate the memory of the last one, right results included."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        allocates = "empty" in getattr(function, "__name__", "")
        return result.fill_(torch.nan) if allocates and result.is_floating_point() else result


class _Reference:
    """The default candidate's results, which every other must reproduce."""

    def __init__(self, run: Callable[[Any], Any], default: Any) -> None:
        self._run = run
        self._buffers = _tensors(run(default))
        self._expected = [buffer.clone() for buffer in self._buffers]
        # What a second run does not repeat, such as the rows of skipped choices, is no result.
        again = zip(self._run_poisoned(default), self._expected, strict=True)
        self._written = [found.isfinite() & (found == expected) for found, expected in again]

    def _run_poisoned(self, candidate: Any) -> list[Tensor]:
        """Candidates may share buffers, where one that writes nothing would seem right."""
        for buffer in filter(torch.is_floating_point, self._buffers):
            buffer.fill_(torch.nan)
        with _PoisonedAllocations():
            return _tensors(self._run(candidate))

    def overflowed(self) -> bool:
        return any(mask.numel() and not mask.any() for mask in self._written)

    def check(self, candidate: Any) -> None:
        if not self._expected:
            raise ValueError("the launch returns no tensor to compare with the default's")
        results = self._run_poisoned(candidate)
        for found, expected, written in zip(results, self._expected, self._written, strict=True):
            if found.shape != expected.shape:
                raise ValueError(f"it gives {found.shape}, and the default {expected.shape}")
            error = _row_norms((found - expected).where(written, 0))
            size = _row_norms(expected.where(written, 0))
            if wrong := int((~(error <= _TOLERANCE * size.maximum(size.mean()))).sum()):
                raise ValueError(f"{wrong} of {size.numel()} rows differ from the default's")

    def restore(self) -> None:
        """Elements that no candidate writes get back what the caller had put there."""
        for buffer, expected in zip(self._buffers, self._expected, strict=True):
            buffer.copy_(expected)


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _row_norms(values: Tensor) -> Tensor:
    """By row, because one wrong tile would vanish in the norm of a whole matrix."""
    return values.float().norm(dim=-1) if values.dim() > 1 else values.float().abs()


@torch.no_grad()
def _tune(problem: Problem, candidates: Sequence[Candidate], run: Callable[..., Any]) -> None:
    default, *others = candidates
    reference = _Reference(run, default)
    try:
        if reference.overflowed():  # as in fp16's first steps; a later call will tune
            return
        times, rejected = {default: milliseconds(functools.partial(run, default))}, {}
        for candidate in others:
            try:
                reference.check(candidate)
                times[candidate] = milliseconds(functools.partial(run, candidate))
            except torch.OutOfMemoryError:
                raise  # says nothing about the candidate
            except Exception as error:
                rejected[candidate] = _reject(problem, candidate, error)
    finally:
        reference.restore()
    record = {
        "fields": getattr(default, "_fields", ()),
        "fastest": min(times, key=times.__getitem__),
        "ms": [*times.items()],
        "rejected": [*rejected.items()],
    }
    (file := _file(problem)).parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(record))
    draft.replace(file)
    _remembered.cache_clear()


def _reject(problem: Problem, candidate: Any, error: Exception) -> str:
    """Warns at once: after an illegal memory access, the process will not live to save a record."""
    reason = f"{type(error).__name__}: {str(error).strip()[:1000]}"
    warnings.warn(
        f"moe-layers: tuning {problem[0]} rejected {candidate}; please report this. {reason}",
        RuntimeWarning,
        stacklevel=1,
    )
    return reason


@functools.cache
def _folder(cache: Path, gpu: str) -> Path:
    digest = hashlib.sha256(f"{gpu} {triton.__version__} {torch.__version__}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return cache / f"tiles-{digest.hexdigest()[:20]}"


def _file(problem: Problem) -> Path:
    """One for each problem, so that ranks never overwrite each other's."""
    return _folder(cache_folder(), launch.card_name()) / ("-".join(map(str, problem)) + ".json")


@functools.cache
def _remembered(gpu: str, problem: Problem) -> Any:
    try:
        return tuple(json.loads(_file(problem).read_text())["fastest"])
    except (KeyError, OSError, TypeError, ValueError):
        return None
