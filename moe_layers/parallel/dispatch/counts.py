"""Every rank's counts, on their way to the host, which needs them as the all-to-alls' sizes."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_layers.parallel.dispatch.topology import Topology
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.groups import Group, size_of


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _all_gather(mine: Tensor, group: Group, async_op: bool) -> tuple[Tensor, Any]:
    everyone = mine.new_empty(size_of(group), *mine.shape)
    return everyone, dist.all_gather_into_tensor(everyone.view(-1), mine.view(-1), group, async_op)


class Counts:
    """Construct it to start the all-gather. The host waits when it first asks for a result.

    Args:
        topology: This rank's.
        mine: Its `count` for each chunk, stacked.
        needs_grad: Whether this rank's tokens or scores need a gradient.
        traffic: Where the wait is reported.
    """

    def __init__(
        self, topology: Topology, mine: Tensor, needs_grad: bool, traffic: Traffic
    ) -> None:
        self._shape, self._traffic = mine.shape, traffic
        message = F.pad(mine.flatten(), (0, 1), value=needs_grad)
        with traffic.timing():
            if topology.tensor_group is None:
                message = message[None]
            else:
                message, _ = _all_gather(message, topology.tensor_group, async_op=False)
            self._gathered, work = _all_gather(message, topology.group, async_op=True)
        self._wait = work.wait
        if mine.device.type == "cuda":
            # On the compute stream, the host would also wait for all that is queued meanwhile.
            with torch.cuda.stream(stream := _side_stream(mine.device)):
                work.wait()
                self._gathered.record_stream(stream)
                pinned = torch.empty_like(self._gathered, device="cpu", pin_memory=True)
                self._gathered = pinned.copy_(self._gathered, non_blocking=True)
                self._wait = stream.record_event().synchronize

    @functools.cached_property
    def _table(self) -> Tensor:
        with self._traffic.timing():
            self._wait()
            return self._gathered.cpu()

    def of_chunk(self, number: int) -> Tensor:
        """On the host, as `Topology.hops` takes them."""
        return self._table[:, :, :-1].unflatten(2, self._shape)[:, :, number]

    def anyone_needs_grad(self) -> bool:
        """Whether any rank said so."""
        return bool(self._table[:, :, -1].any())
