"""Which parallel layouts divide a model and a number of ranks, and how a sequence is divided."""

import itertools
import math
from collections.abc import Sequence

from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError


def check_layout(expert: int, tensor: int, ranks: int, config: MoEConfig | None = None) -> None:
    """Refuse sizes that do not divide, naming the nearest that do."""

    def fault(expert: int, tensor: int) -> str | None:
        if ranks % (expert * tensor):
            return f"expert x tensor must divide the number of ranks ({ranks})"
        if config and config.num_experts % expert:
            return f"expert must divide num_experts ({config.num_experts})"
        if config and config.hidden_dim % tensor:
            return f"tensor must divide hidden_dim ({config.hidden_dim})"
        return None

    for name, size in (("expert", expert), ("tensor", tensor)):
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ConfigError(f"{name}={size!r} is not allowed: use a whole number of at least 1")
    if reason := fault(expert, tensor):
        sizes = [size for size in range(1, min(ranks, 2**16) + 1) if ranks % size == 0]
        fitting = [(e, t) for e in sizes for t in sizes if not fault(e, t)]
        fitting.sort(
            key=lambda pair: abs(math.log(pair[0] / expert)) + abs(math.log(pair[1] / tensor))
        )
        nearest = "; ".join(f"expert={e}, tensor={t}" for e, t in fitting[:3])
        raise ConfigError(
            f"the layout expert={expert}, tensor={tensor} does not divide: {reason}. "
            f"The nearest that do: {nearest}"
        )


def zigzag(bounds: Sequence[int], rank: int, size: int) -> list[tuple[int, int]]:
    """A context rank's ranges of tokens. Each sequence is cut into 2 x `size` chunks, which are
    dealt from both ends, as Megatron does.
    """
    spans = []
    for start, stop in itertools.pairwise(bounds):
        chunk, rest = divmod(stop - start, 2 * size)
        if rest:
            raise ConfigError(
                f"a sequence of {stop - start} tokens cannot be split over {size} context-parallel "
                f"ranks: pad it to a multiple of {2 * size}"
            )
        for index in (rank, 2 * size - 1 - rank):
            spans.append((start + index * chunk, start + (index + 1) * chunk))
    return spans
