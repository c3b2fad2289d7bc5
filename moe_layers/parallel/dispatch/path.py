"""One chunk's way to its experts and back, without autograd. Each way is the other's gradient.

The first hop is the one between nodes, if there are several. It runs in the background.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from moe_layers.kernels.ops.combine import combine, spread
from moe_layers.parallel.dispatch.counts import Counts
from moe_layers.parallel.dispatch.topology import Hop, Level, Topology
from moe_layers.parallel.dispatch.traffic import Traffic
from moe_layers.parallel.groups import rank_in

Wait = Callable[[], list[Tensor]]  # blocks until what was sent has arrived, and returns it


def split_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The scores and the experts, each [T, k], of [T, 2k] labels."""
    scores, experts = labels.chunk(2, dim=1)
    return scores, experts.long()


class Path:
    """Carries [T, any width] tensors, a row for each token.

    Args:
        topology: This rank's.
        backend: The kernels'.
        experts: [T, k] choices.
        counts: Those of all chunks.
        chunk: This one's number.
    """

    def __init__(
        self, topology: Topology, backend: str, experts: Tensor, counts: Counts, chunk: int
    ) -> None:
        self.topology, self.counts, self._backend, self._chunk = topology, counts, backend, chunk
        # Those of later hops follow from the labels that first arrive.
        self._slots = [topology.slots(topology.levels[0], experts)]

    @functools.cached_property
    def _hops(self) -> list[Hop]:
        return self.topology.hops(self.counts.of_chunk(self._chunk))

    def choices(self) -> int:
        """How many choices of the tokens that come here name this rank's experts."""
        return self.topology.choices_here(self.counts.of_chunk(self._chunk))

    def send_out(self, tensors: Sequence[Tensor], traffic: Traffic | None) -> Wait:
        """Start copying tokens to their experts' ranks. The first call's last tensor is labels."""
        # Given room for every slot, the device can make these copies while the counts travel.
        leaving = self._spread(tensors, 0, self._slots[0].numel())
        first = self._hops[0]
        wait = _all_to_all(first, [rows[: sum(first.sent)] for rows in leaving], traffic)

        def finish() -> list[Tensor]:
            arrived = wait()
            for number, hop in enumerate(self._hops[1:], 1):
                if number == len(self._slots):
                    self._slots.append(self.topology.slots(hop.level, split_labels(arrived[-1])[1]))
                arrived = _all_to_all(hop, self._spread(arrived, number, sum(hop.sent)), traffic)()
            return arrived

        return finish

    def send_back(self, tensors: Sequence[Tensor], traffic: Traffic | None) -> Wait:
        """Start returning rows to their tokens' ranks, summing a token's rows after each hop."""
        for number in range(len(self._hops) - 1, 0, -1):
            returned = _all_to_all(self._hops[number].reversed(), tensors, traffic)()
            tensors = self._combine(returned, number)
        wait = _all_to_all(self._hops[0].reversed(), tensors, traffic)
        return lambda: self._combine(wait(), 0)

    def _spread(self, tensors: Sequence[Tensor], hop: int, rows: int) -> list[Tensor]:
        return [spread(self._backend, tensor, self._slots[hop], rows) for tensor in tensors]

    def _combine(self, tensors: Sequence[Tensor], hop: int) -> list[Tensor]:
        return [combine(self._backend, tensor, self._slots[hop]) for tensor in tensors]


def _all_to_all(hop: Hop, tensors: Sequence[Tensor], traffic: Traffic | None) -> Wait:
    timing = contextlib.nullcontext if traffic is None else traffic.timing
    leaving = [tensor.contiguous() for tensor in tensors]
    arriving = [tensor.new_empty(sum(hop.received), tensor.shape[1]) for tensor in tensors]
    with timing():
        pending = [
            dist.all_to_all_single(into, rows, hop.received, hop.sent, hop.group, async_op=True)
            for into, rows in zip(arriving, leaving, strict=True)
        ]
    if traffic is not None:
        row_bytes = sum(tensor.shape[1] * tensor.element_size() for tensor in tensors)
        sent = (sum(hop.sent) - hop.sent[rank_in(hop.group)]) * row_bytes
        traffic.bytes_sent += sent
        traffic.bytes_between_nodes += sent if hop.level is Level.BETWEEN_NODES else 0

    def wait() -> list[Tensor]:
        with timing():
            while pending:
                pending.pop().wait()
        return arriving

    return wait
