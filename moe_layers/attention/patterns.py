"""The layouts. Rows are blocks of queries, columns of keys. The grids have DeepSpeed's names.

torch is imported only to build one, so that a recipe can be checked without it.
"""

import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from moe_layers.config import ATTENTION_BLOCKS as BLOCKS
from moe_layers.options import ConfigError, option, validate

if TYPE_CHECKING:
    from torch import Tensor

Areas = Iterator[tuple[int, int, int, int, int]]  # the fields of `plans.areas.Area`
_BLOCK_HELP = "tokens per block: 16, 32, 64 or 128"
_LOCAL_HELP = "blocks in a window (for topk, the own one and those before it)"
_DIRECTIONS = ("bidirectional", "unidirectional")


def _direction(default: str = "bidirectional") -> Any:
    return option(default, help="whether later blocks are seen", choices=_DIRECTIONS)


def _window() -> Any:
    return option(3, help="blocks in a window that is centred on the query", at_least=1)


def _horizontal() -> Any:
    return option(False, help="global blocks also see every block")


def _global_count() -> Any:
    return option(1, help="global blocks (in each window, for fixed)", at_least=0)


def _random_count(default: int) -> Any:
    return option(default, help="random blocks in each row", at_least=0)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """An attention layout. A subclass declares its parameters with `option`, and fills the grid in
    `_draw`. Rows are blocks of queries, and columns blocks of keys.
    """

    block: int = option(16, help=_BLOCK_HELP)
    different_layout_per_head: bool = option(False, help="give each head a layout of its own")
    attention: str = _direction()

    def __post_init__(self) -> None:
        validate(self)
        self._require(self.block in BLOCKS, "block", f"one of {BLOCKS}")
        sees_all = getattr(self, "horizontal_global_attention", False)
        self._require(
            not (sees_all and self.unidirectional),
            "attention",
            "bidirectional with horizontal_global_attention",
        )

    def _require(self, holds: bool, name: str, remedy: str) -> None:
        if not holds:
            value = getattr(self, name)
            raise ConfigError(
                f"{type(self).__name__}.{name}={value!r} is not allowed: use {remedy}"
            )

    @property
    def unidirectional(self) -> bool:
        """Whether a block sees no later one."""
        return self.attention == "unidirectional"

    def build(self, num_heads: int, blocks: int) -> "Tensor":
        """The layout as a bool tensor [`num_heads` or 1, `blocks`, `blocks`], on the CPU."""
        import torch

        heads = num_heads if self.different_layout_per_head else 1
        layout = torch.zeros(heads, blocks, blocks, dtype=torch.bool, device="cpu")
        for head, grid in enumerate(layout):
            self._draw(grid, head)
        return layout.tril_() if self.unidirectional else layout

    def _draw(self, grid: "Tensor", head: int) -> None:
        from moe_layers.kernels.plans.areas import draw_areas

        draw_areas(grid, [*self._areas(len(grid), head)])

    def _areas(self, blocks: int, head: int) -> Areas:
        """One head's live blocks. A layout that has this needs no grid, and no `_draw`."""
        raise NotImplementedError

    def areas(self, num_heads: int, blocks: int) -> "Tensor | None":
        """What `build(num_heads, blocks)` gives, in both directions, as areas; or None."""
        from moe_layers.kernels.plans.areas import stack_areas

        if (type(self)._draw, type(self).build) != (Layout._draw, Layout.build):
            return None
        heads = num_heads if self.different_layout_per_head else 1
        return stack_areas([[*self._areas(blocks, head)] for head in range(heads)])


def _windows(blocks: int, sizes: tuple[int, ...]) -> Areas:
    """Squares along the diagonal. The last size repeats."""
    start, remaining = 0, iter(sizes)
    while start < blocks:
        end = min(start + next(remaining, sizes[-1]), blocks)
        yield start, end, start, end, 0
        start = end


def _band(blocks: int, window: int) -> Areas:
    reach = min(window // 2, blocks)
    yield 0, blocks, -reach, reach + 1, 1


def _global(blocks: int, start: int, end: int, horizontal: bool) -> Areas:
    start, end = min(start, blocks), min(end, blocks)
    yield 0, blocks, start, end, 0
    if horizontal:
        yield start, end, 0, blocks, 0


@dataclass(frozen=True, kw_only=True)
class _WithRandomBlocks(Layout):
    seed: int = option(0, help="decides the random blocks, on every rank alike", at_least=0)

    def _random(self, blocks: int, head: int, count: int) -> Areas:
        source = random.Random(f"{self.seed} {head}")
        for row in range(blocks if count else 0):
            visible = row + 1 if self.unidirectional else blocks
            for column in source.sample(range(visible), min(count, visible)):
                yield row, row + 1, column, column + 1, 0


@dataclass(frozen=True, kw_only=True)
class _WithGlobalRanges(Layout):
    global_block_indices: tuple[int, ...] = option((0,), help="the global blocks", at_least=0)
    global_block_end_indices: tuple[int, ...] | None = option(
        None, help="makes each global block the start of a range that ends before this", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        starts, ends = self.global_block_indices, self.global_block_end_indices
        paired = ends is None or (
            len(ends) == len(starts) and all(a < b for a, b in zip(starts, ends, strict=True))
        )
        self._require(paired, "global_block_end_indices", f"one end above each of {starts}")

    def _ranges(self, blocks: int, horizontal: bool) -> Areas:
        starts = self.global_block_indices
        ends = self.global_block_end_indices or [start + 1 for start in starts]
        for start, end in zip(starts, ends, strict=True):
            yield from _global(blocks, start, end, horizontal)


@dataclass(frozen=True, kw_only=True)
class Dense(Layout):
    """Every block."""

    def _areas(self, blocks: int, head: int) -> Areas:
        yield 0, blocks, 0, blocks, 0


@dataclass(frozen=True, kw_only=True)
class Fixed(Layout):
    """Separate windows, whose last blocks are global (Sparse Transformer)."""

    num_local_blocks: int = option(4, help=_LOCAL_HELP, at_least=1)
    num_global_blocks: int = _global_count()
    horizontal_global_attention: bool = _horizontal()
    num_different_global_patterns: int = option(
        1, help="heads take turns through this many choices of global blocks", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        window, count = self.num_local_blocks, self.num_global_blocks
        self._require(
            count > 0 and window % count == 0,
            "num_global_blocks",
            f"a divisor of num_local_blocks ({window})",
        )
        most = window // count if self.different_layout_per_head else 1
        self._require(
            self.num_different_global_patterns <= most,
            "num_different_global_patterns",
            "at most num_local_blocks / num_global_blocks, and 1 without different_layout_per_head",
        )

    def _areas(self, blocks: int, head: int) -> Areas:
        window, count = self.num_local_blocks, self.num_global_blocks
        yield from _windows(blocks, (window,))
        place = window - (1 + head % self.num_different_global_patterns) * count
        for first in range(0, blocks, window):
            start = max(min(first + place, blocks - count), 0)  # the last window may be short
            yield from _global(blocks, start, start + count, self.horizontal_global_attention)


@dataclass(frozen=True, kw_only=True)
class Variable(_WithRandomBlocks, _WithGlobalRanges):
    """Windows of chosen sizes, chosen global blocks, and random blocks."""

    num_random_blocks: int = _random_count(0)
    local_window_blocks: tuple[int, ...] = option(
        (4,), help="the sizes of successive windows; the last repeats", at_least=1
    )
    horizontal_global_attention: bool = _horizontal()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(bool(self.local_window_blocks), "local_window_blocks", "at least one size")

    def _areas(self, blocks: int, head: int) -> Areas:
        yield from self._random(blocks, head, self.num_random_blocks)
        yield from _windows(blocks, self.local_window_blocks)
        yield from self._ranges(blocks, self.horizontal_global_attention)


@dataclass(frozen=True, kw_only=True)
class BigBird(_WithRandomBlocks):
    """A sliding window, the first blocks as global ones, and random blocks."""

    num_random_blocks: int = _random_count(1)
    num_sliding_window_blocks: int = _window()
    num_global_blocks: int = _global_count()

    def _areas(self, blocks: int, head: int) -> Areas:
        yield from self._random(blocks, head, self.num_random_blocks)
        yield from _band(blocks, self.num_sliding_window_blocks)
        yield from _global(blocks, 0, self.num_global_blocks, True)


@dataclass(frozen=True, kw_only=True)
class Longformer(_WithGlobalRanges):
    """A sliding window, and chosen global blocks."""

    num_sliding_window_blocks: int = _window()

    def _areas(self, blocks: int, head: int) -> Areas:
        yield from _band(blocks, self.num_sliding_window_blocks)
        yield from self._ranges(blocks, True)


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(Layout):
    """A sliding window alone. As in DeepSpeed, it is unidirectional by default."""

    num_sliding_window_blocks: int = _window()
    attention: str = _direction("unidirectional")

    def _areas(self, blocks: int, head: int) -> Areas:
        yield from _band(blocks, self.num_sliding_window_blocks)


@dataclass(frozen=True, eq=False)
class Custom(Layout):
    """Your own boolean matrix: [blocks, blocks], or [heads, blocks, blocks]."""

    matrix: Any = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__  # the inherited ones ignore the matrix

    def __post_init__(self) -> None:
        import torch

        super().__post_init__()
        matrix = torch.as_tensor(self.matrix, device="cpu")
        square = matrix.dim() in (2, 3) and matrix.shape[-1] == matrix.shape[-2] > 0
        if not square or not ((matrix == 0) | (matrix == 1)).all():
            raise ConfigError(
                f"Custom.matrix of shape {[*matrix.shape]} and dtype {matrix.dtype} is "
                "not allowed: "
                "use booleans, [blocks, blocks] or [heads, blocks, blocks]"
            )
        own = matrix.bool().reshape(-1, *matrix.shape[-2:]).clone()
        object.__setattr__(self, "matrix", own)
        object.__setattr__(
            self, "different_layout_per_head", self.different_layout_per_head or len(own) > 1
        )

    def build(self, num_heads: int, blocks: int) -> "Tensor":
        heads, size, _ = self.matrix.shape
        if heads not in (1, num_heads) or size < blocks:
            raise ConfigError(
                f"Custom.matrix has {heads} heads and {size} blocks: num_heads={num_heads} needs 1 "
                f"or {num_heads} heads, and max_seq_length needs {blocks} blocks of {self.block}"
            )
        return super().build(num_heads, blocks)

    def _draw(self, grid: "Tensor", head: int) -> None:
        grid.copy_(self.matrix[head % len(self.matrix), : len(grid), : len(grid)])


@dataclass(frozen=True, kw_only=True)
class Rule(Layout):
    """A layout that is worked out for each batch, so that no grid is saved."""

    attention: str = _direction("unidirectional")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(not self.different_layout_per_head, "different_layout_per_head", "False")

    def numbers(self) -> dict[str, int]:
        """What a checkpoint records of it."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Window(Rule):
    """A window that is exact to the token, and a document's first tokens.

    A query sees itself and the `size` - 1 tokens before it; if bidirectional, as many after it too.
    `block` changes only the speed.
    """

    block: int = option(64, help=_BLOCK_HELP)
    size: int = option(
        256, help="tokens in a window, the query's own among them", at_least=1, below=2**31
    )
    first_tokens: int = option(
        0, help="tokens at a document's start that every query sees", at_least=0, below=2**31
    )

    def numbers(self) -> dict[str, int]:
        return {"size": self.size, "first_tokens": self.first_tokens}

    def _areas(self, blocks: int, head: int) -> Areas:
        from moe_layers.kernels.plans.areas import window_areas

        yield from window_areas(self.size, self.first_tokens, self.block, blocks)


@dataclass(frozen=True, kw_only=True)
class TopK(Rule):
    """Each query token chooses its blocks by content, for each key-value head.

    Its own block, those just before it (`num_local_blocks` in all) and the first
    `num_global_blocks` always count among the `num_blocks`. Those alone are what `build` shows.
    """

    block: int = option(32, help=_BLOCK_HELP)
    num_blocks: int = option(8, help="blocks that each query token sees", at_least=1)
    num_local_blocks: int = option(2, help=_LOCAL_HELP, at_least=1)
    num_global_blocks: int = _global_count()
    scorer: str = option(
        "mean_key", help="what chooses the other blocks", choices=("mean_key", "indexer")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        forced = self.num_local_blocks + self.num_global_blocks
        self._require(
            self.num_blocks >= forced,
            "num_blocks",
            f"at least num_local_blocks + num_global_blocks ({forced})",
        )
        if self.num_blocks == forced and self.scorer == "indexer":
            warnings.warn(
                f"moe-layers: the local and global blocks fill all {forced}, so the indexer has "
                "none to choose: raise num_blocks",
                stacklevel=1,
            )

    def numbers(self) -> dict[str, int]:
        names = ("block", "num_blocks", "num_local_blocks", "num_global_blocks")
        return {name: getattr(self, name) for name in names}

    def _areas(self, blocks: int, head: int) -> Areas:
        yield 0, blocks, 1 - min(self.num_local_blocks, blocks), 1, 1
        yield from _global(blocks, 0, self.num_global_blocks, False)


MODES: dict[str, type[Layout]] = {
    "dense": Dense,
    "fixed": Fixed,
    "variable": Variable,
    "bigbird": BigBird,
    "longformer": Longformer,
    "bslongformer": Longformer,
    "sliding_window": SlidingWindow,
    "window": Window,
    "topk": TopK,
}
