"""The layouts, with DeepSpeed's parameter names. Rows are blocks of queries, columns of keys.

torch is imported only to build one, so that a recipe can be checked without it.
"""

import random
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from moe_layers.options import ConfigError, option, validate

if TYPE_CHECKING:
    from torch import Tensor

BLOCKS = (16, 32, 64, 128)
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

    block: int = option(16, help="tokens per block: 16, 32, 64 or 128")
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
        raise NotImplementedError


def _draw_windows(grid: "Tensor", sizes: tuple[int, ...]) -> None:
    """Squares along the diagonal. The last size repeats."""
    start, remaining = 0, iter(sizes)
    while start < len(grid):
        end = start + next(remaining, sizes[-1])
        grid[start:end, start:end] = True
        start = end


def _draw_band(grid: "Tensor", window: int) -> None:
    for offset in range(-min(window // 2, len(grid)), min(window // 2, len(grid)) + 1):
        grid.diagonal(offset).fill_(True)


def _draw_global(grid: "Tensor", start: int, end: int, horizontal: bool) -> None:
    grid[:, start:end] = True
    if horizontal:
        grid[start:end] = True


@dataclass(frozen=True, kw_only=True)
class _WithRandomBlocks(Layout):
    seed: int = option(0, help="decides the random blocks, on every rank alike", at_least=0)

    def _draw_random(self, grid: "Tensor", head: int, count: int) -> None:
        source = random.Random(f"{self.seed} {head}")
        for row in range(len(grid) if count else 0):
            visible = row + 1 if self.unidirectional else len(grid)
            grid[row, source.sample(range(visible), min(count, visible))] = True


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

    def _draw_ranges(self, grid: "Tensor", horizontal: bool) -> None:
        starts = self.global_block_indices
        ends = self.global_block_end_indices or [start + 1 for start in starts]
        for start, end in zip(starts, ends, strict=True):
            _draw_global(grid, start, end, horizontal)


@dataclass(frozen=True, kw_only=True)
class Dense(Layout):
    """Every block."""

    def _draw(self, grid: "Tensor", head: int) -> None:
        grid.fill_(True)


@dataclass(frozen=True, kw_only=True)
class Fixed(Layout):
    """Separate windows, whose last blocks are global (Sparse Transformer)."""

    num_local_blocks: int = option(4, help="blocks in a window", at_least=1)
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

    def _draw(self, grid: "Tensor", head: int) -> None:
        window, count = self.num_local_blocks, self.num_global_blocks
        _draw_windows(grid, (window,))
        place = window - (1 + head % self.num_different_global_patterns) * count
        for first in range(0, len(grid), window):
            start = max(min(first + place, len(grid) - count), 0)  # the last window may be short
            _draw_global(grid, start, start + count, self.horizontal_global_attention)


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

    def _draw(self, grid: "Tensor", head: int) -> None:
        self._draw_random(grid, head, self.num_random_blocks)
        _draw_windows(grid, self.local_window_blocks)
        self._draw_ranges(grid, self.horizontal_global_attention)


@dataclass(frozen=True, kw_only=True)
class BigBird(_WithRandomBlocks):
    """A sliding window, the first blocks as global ones, and random blocks."""

    num_random_blocks: int = _random_count(1)
    num_sliding_window_blocks: int = _window()
    num_global_blocks: int = _global_count()

    def _draw(self, grid: "Tensor", head: int) -> None:
        self._draw_random(grid, head, self.num_random_blocks)
        _draw_band(grid, self.num_sliding_window_blocks)
        _draw_global(grid, 0, self.num_global_blocks, True)


@dataclass(frozen=True, kw_only=True)
class Longformer(_WithGlobalRanges):
    """A sliding window, and chosen global blocks."""

    num_sliding_window_blocks: int = _window()

    def _draw(self, grid: "Tensor", head: int) -> None:
        _draw_band(grid, self.num_sliding_window_blocks)
        self._draw_ranges(grid, True)


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(Layout):
    """A sliding window alone. As in DeepSpeed, it is unidirectional by default."""

    num_sliding_window_blocks: int = _window()
    attention: str = _direction("unidirectional")

    def _draw(self, grid: "Tensor", head: int) -> None:
        _draw_band(grid, self.num_sliding_window_blocks)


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


MODES: dict[str, type[Layout]] = {
    "dense": Dense,
    "fixed": Fixed,
    "variable": Variable,
    "bigbird": BigBird,
    "longformer": Longformer,
    "bslongformer": Longformer,
    "sliding_window": SlidingWindow,
}
