"""What the layer asks of a dispatcher. T tokens of width D, k choices each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from moe_layers.parallel.dispatch.traffic import Traffic


class Received(NamedTuple):
    """The N tokens that this rank's experts are to work on.

    Attributes:
        x: [N, D].
        experts: [N, k], counted from this rank's first expert. Other ranks' experts are skipped.
        scores: [N, k].
        max_rows: A bound on the choices that are not skipped, if one is known. It saves memory.
    """

    x: Tensor
    experts: Tensor
    scores: Tensor
    max_rows: int | None = None


class Chunk(Protocol):
    """Some neighbouring tokens on their way to the experts and back.

    Each stage is called once, in this order, and in the same order on all ranks. Other work may
    run between two stages. Autograd must be able to follow the tokens and scores through them.
    """

    def start_dispatch(self) -> None:
        """Begin to send the tokens to the ranks that hold their experts."""

    def finish_dispatch(self) -> Received:
        """Wait for the tokens that all ranks sent here."""

    def start_combine(self, output: Tensor) -> None:
        """Begin to send back `output`, [N, D]: each received token's weighted sum of experts."""

    def finish_combine(self) -> Tensor:
        """Wait for it, and return [the chunk's tokens, D]: each token's sum over the ranks."""


@runtime_checkable
class Dispatcher(Protocol):
    """Moves tokens to their experts' ranks and back. It keeps nothing between calls."""

    def prepare(
        self, x: Tensor, experts: Tensor, scores: Tensor, traffic: Traffic
    ) -> Sequence[Chunk]:
        """Plan one call of the layer. Every rank calls this together.

        Args:
            x: [T, D] tokens.
            experts: [T, k] choices among all ranks' experts. `num_experts` is none.
            scores: [T, k] weights of the choices.
            traffic: Where to report bytes and waiting time, for the layer's statistics.

        Returns:
            At least one chunk. Together they cover the tokens, in order.
        """


class Overlapping:
    """Stands in for `chunk`, and calls `work` as soon as its dispatch has started.

    Autograd goes back in the opposite order, so the work's backward pass overlaps too.
    """

    def __init__(self, chunk: Chunk, work: Callable[[], Any]) -> None:
        self._chunk, self._work = chunk, work

    def start_dispatch(self) -> None:
        """Begin to send the tokens, and do the work."""
        self._chunk.start_dispatch()
        self._work()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chunk, name)


def run_stages(chunks: Sequence[Chunk], run_experts: Callable[[Received], Tensor]) -> Tensor:
    """Take the chunks through their stages, overlapping communication with the experts' work.

    Args:
        chunks: From `Dispatcher.prepare`.
        run_experts: Gives this rank's [N, D] output for what it received.

    Returns:
        [T, D], each token's weighted sum of all its experts.
    """
    # While the experts work on a chunk, the one before returns and the one after arrives. Nothing
    # is in flight at other times, when it would hold up a hop within a node.
    outputs: list[Tensor] = []
    sums = []
    chunks[0].start_dispatch()
    for number, chunk in enumerate(chunks):
        received = chunk.finish_dispatch()
        if number > 0:
            chunks[number - 1].start_combine(outputs.pop())
        if number + 1 < len(chunks):
            chunks[number + 1].start_dispatch()
        outputs.append(run_experts(received))
        if number > 0:
            sums.append(chunks[number - 1].finish_combine())
    chunks[-1].start_combine(outputs.pop())
    sums.append(chunks[-1].finish_combine())
    return sums[0] if len(sums) == 1 else torch.cat(sums)
