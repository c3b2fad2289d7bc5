"""Run a step of saving or loading on all ranks, which succeed or fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Result = TypeVar("Result")


def on_every_rank(action: Callable[[], Result]) -> list[Result]:
    """Call a function on every rank. If it fails on one, all raise, and none is left waiting.

    Args:
        action: takes no arguments, and returns something that pickles.

    Returns:
        Every rank's result, in the order of the ranks.
    """
    if not dist.is_initialized():
        return [action()]
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = action()
    except Exception as error:
        dist.all_gather_object(outcomes, (f"{type(error).__name__}: {error}", None))
        raise
    dist.all_gather_object(outcomes, (None, result))
    for rank, (failure, _) in enumerate(outcomes):
        if failure:
            raise RuntimeError(f"rank {rank} failed with the checkpoint: {failure}")
    return [result for _, result in outcomes]
