"""The dispatcher of a rank that holds all experts: no token moves."""

from collections.abc import Sequence

from torch import Tensor

from moe_layers.parallel.dispatch.protocol import Chunk, Received
from moe_layers.parallel.dispatch.traffic import Traffic


class Local:
    """A `Dispatcher` whose one chunk hands the tokens straight to this rank's experts."""

    def prepare(
        self, x: Tensor, experts: Tensor, scores: Tensor, traffic: Traffic
    ) -> Sequence[Chunk]:
        return [_LocalChunk(Received(x, experts, scores))]


class _LocalChunk:
    def __init__(self, tokens: Received) -> None:
        self._tokens = tokens

    def start_dispatch(self) -> None:
        pass

    def finish_dispatch(self) -> Received:
        return self._tokens

    def start_combine(self, output: Tensor) -> None:
        self._output = output

    def finish_combine(self) -> Tensor:
        return self._output
