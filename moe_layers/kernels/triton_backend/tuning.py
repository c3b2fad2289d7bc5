"""Which of a kernel's few candidate tiles to launch.

It is the first, unless the cache on disk names another for this card and these widths. Timing
happens only with MOE_LAYERS_TUNE=1, because another tile may round otherwise, and a run should
repeat. The token count is no part of what is remembered.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
import triton.testing
from triton.runtime.errors import OutOfResources

from moe_layers.kernels import select
from moe_layers.kernels.cache import cache_folder
from moe_layers.kernels.triton_backend import launch

SWITCH = "MOE_LAYERS_TUNE"
MOST_CANDIDATES = 4
Tiles = TypeVar("Tiles", bound=tuple[Any, ...])
Result = TypeVar("Result")


@functools.cache
def _folder(cache: Path, card: str) -> Path:
    digest = hashlib.sha256(f"{card} {triton.__version__}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return cache / f"tiles-{digest.hexdigest()[:20]}"


def _file(problem: tuple[Any, ...]) -> Path:
    """One for each problem, so that ranks never overwrite each other's."""
    return _folder(cache_folder(), launch.card_name()) / ("-".join(map(str, problem)) + ".json")


@functools.cache
def _remembered(card: str, problem: tuple[Any, ...]) -> Any:
    try:
        return tuple(json.loads(_file(problem).read_text())["fastest"])
    except (KeyError, OSError, TypeError, ValueError):
        return None


def milliseconds(run: Callable[[], Any]) -> float:
    return float(triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median"))


def _tune(problem: tuple[Any, ...], candidates: Sequence[Tiles], run: Callable[..., Any]) -> None:
    times = {}
    for tiles in candidates[:MOST_CANDIDATES]:
        with contextlib.suppress(OutOfResources):
            times[tiles] = milliseconds(functools.partial(run, tiles))
    facts = {"fastest": min(times, key=times.__getitem__), "ms": [*times.items()]}
    (file := _file(problem)).parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(facts))
    draft.replace(file)
    _remembered.cache_clear()


def run_tuned(
    problem: tuple[Any, ...], candidates: Sequence[Tiles], run: Callable[[Tiles], Result]
) -> Result:
    """`run` must give the same result however often it is called."""
    if len(candidates) == 1:
        return run(candidates[0])
    card = launch.card_name()
    if os.environ.get(SWITCH) == "1" and _remembered(card, problem) is None and _may_time():
        _tune(problem, candidates, run)
    fastest = _remembered(card, problem)
    return run(next((tiles for tiles in candidates if tiles == fastest), candidates[0]))


def _may_time() -> bool:
    """Not in a CUDA graph, and not on the self-check's tiny problem."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not capturing and not select.checking.get()
