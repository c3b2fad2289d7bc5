"""The ranks wait for a save or a load for as long as it takes, and share its failure."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from moe_layers.options import ConfigError
from moe_layers.parallel.groups import Group

Result = TypeVar("Result")


class CheckpointRanks:
    """All ranks, in a process group of their own. Every rank must make one, at the same point.

    The job's other groups keep their timeout, so that a hung training step is still noticed.

    Args:
        size: The job's number of ranks.
    """

    def __init__(self, size: int) -> None:
        self.group: Group = dist.new_group(timeout=timedelta(days=365)) if size > 1 else None
        self.exchange(None)  # NCCL connects at a group's first use, under the store's own timeout

    def exchange(self, value: Any) -> list[Any]:
        """All-gather `value`, which pickles. Returns every rank's, in the order of the ranks."""
        if self.group is None:
            return [value]
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def run(self, action: Callable[[], Result]) -> Result:
        """Call `action` on every rank, and return its result once the slowest has finished.

        A refusal or a file's error on one rank is raised on all. Any other error may have broken
        off a collective, so it is left to end this process, and the launcher ends the rest.
        """
        try:
            result = action()
        except (ConfigError, OSError) as error:
            self.exchange(str(error))
            raise
        for rank, failure in enumerate(self.exchange(None)):
            if failure is not None:
                raise ConfigError(f"on rank {rank}: {failure}")
        return result
