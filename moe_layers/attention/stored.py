"""The attention layout that a module holds, and what a checkpoint records of it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layers.attention.patterns import Layout, Rule, Window
from moe_layers.kernels.plans.areas import areas_of_grid, draw_areas
from moe_layers.options import ALLOW_VARIABLE, ConfigError, allowed_changes
from moe_layers.parallel.groups import Group
from moe_layers.stamp import FORMAT_VERSION

LARGEST_GRID = 1 << 22  # cells. A larger layout is held as areas.
_KINDS = ("a layout of fixed blocks", "Window", "TopK with mean_key", "TopK with an indexer")


class StoredLayout:
    """A grid on the module's device, or areas on the host for as long as nobody asks for one."""

    def __init__(self, heads: int, blocks: int, causal: bool, place: Tensor) -> None:
        self.shape, self._causal = (heads, blocks, blocks), causal
        self._place = place.new_empty(0)  # remembers the device
        self._grid: Tensor | None = None
        self._areas = torch.empty(0, device="cpu")
        # A state dict's grid. A loader may write into it, so it is read once more before it goes.
        self._lent: Tensor | None = None

    def reset(self, pattern: Layout, num_heads: int) -> None:
        heads, blocks, _ = self.shape
        is_large = heads * blocks * blocks > LARGEST_GRID
        self._grid = self._lent = None
        if is_large and (areas := pattern.areas(num_heads, blocks)) is not None:
            self._areas = areas
        else:
            grid = pattern.build(num_heads, blocks)
            self.grid = (grid.tril_() if self._causal else grid).to(self._place.device)

    def _drawn(self) -> Tensor:
        if self._lent is not None:
            return self._lent
        with torch.inference_mode(False):
            grid = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
            for head, areas in zip(grid, self._areas, strict=True):
                draw_areas(head, areas.tolist())
            return grid.tril_() if self._causal else grid

    def _adopt(self, grid: Tensor) -> None:
        self._lent, grid = None, grid.to("cpu", torch.bool)
        if torch.equal(grid, self._drawn()):
            return
        if (areas := areas_of_grid(grid)) is None:
            self.grid = grid.to(self._place.device, copy=True)
        else:
            self._areas = areas

    @property
    def has_grid(self) -> bool:
        return self._grid is not None

    @property
    def grid(self) -> Tensor:
        """From here on it is the layout, since its reader may write to it."""
        if self._grid is None:
            self._grid, self._lent = self._drawn().to(self._place.device), None
        return self._grid

    @grid.setter
    def grid(self, grid: Tensor) -> None:
        self._grid, self._lent, self._place = grid, None, grid.new_empty(0)

    def for_kernels(self) -> Tensor:
        if self._lent is not None and not torch.compiler.is_compiling():
            self._adopt(self._lent)
        if self._grid is not None:
            return self._grid
        return self._areas if self._lent is None else self._lent

    def for_state_dict(self) -> Tensor:
        if self._grid is not None:
            return self._grid
        self._lent = self._drawn()
        return self._lent

    def move(self, apply: Callable[[Tensor], Tensor]) -> None:
        self._place = apply(self._place)
        if self._grid is not None:
            self._grid = apply(self._grid)

    def load(self, saved: Tensor, assign: bool, key: str) -> None:
        """The layout of a shorter `max_seq_length` becomes the top-left corner."""
        heads, blocks, _ = self.shape if self._grid is None else self._grid.shape
        side = saved.shape[-1] if saved.dim() else 0
        if saved.shape not in [(1, side, side), (heads, side, side)] or side > blocks:
            raise ConfigError(
                f"{key} is {[heads, blocks, blocks]} here and {[*saved.shape]} in the "
                "checkpoint: use its block, num_heads and different_layout_per_head, and at least "
                "its max_seq_length"
            )
        saved = saved.expand(heads, side, side)
        if self._grid is None:
            grid = self._drawn()
            grid[:, :side, :side] = saved
            self._adopt(grid)
        elif assign and side == blocks:
            self.grid = saved.bool().contiguous()
        else:
            self._grid[:, :side, :side].copy_(saved)

    def broadcast(self, group: Group) -> None:
        """Give every rank the layout of the group's first."""
        shared = [self.for_kernels().cpu()]
        dist.broadcast_object_list(shared, group=group, group_src=0)
        if shared[0].dtype == torch.bool:
            self.grid.copy_(shared[0])
        else:
            self._grid, self._areas = None, shared[0]


def _kind(pattern: Layout) -> int:
    if not isinstance(pattern, Rule):
        return 0
    return 1 if isinstance(pattern, Window) else 2 + (getattr(pattern, "scorer", "") == "indexer")


def stamp_of(pattern: Layout, causal: bool) -> Tensor:
    """The format, block and causal. A rule has no grid to save, so its kind and numbers follow."""
    fields = [FORMAT_VERSION, pattern.block, causal]
    if isinstance(pattern, Rule):
        fields += [_kind(pattern), *pattern.numbers().values(), 0, 0][:5]
    return torch.tensor(fields, dtype=torch.int32, device="cpu")


def check_stamp(saved: Tensor, pattern: Layout, causal: bool, key: str) -> None:
    """Refuse a checkpoint whose weights were trained to see other keys."""
    version, block, was_causal, kind, *numbers = (*map(int, saved.tolist()), 0)
    if version > FORMAT_VERSION:
        raise ConfigError(f"{key} was saved in format {version}: upgrade moe-layers")
    if was_causal != causal or (block != pattern.block and kind == _kind(pattern) == 0):
        raise ConfigError(
            f"{key} was saved with block={block} and causal={bool(was_causal)}, and here "
            f"they are {pattern.block} and {causal}: use the checkpoint's"
        )
    changes = {}
    if kind != _kind(pattern):
        changes["scorer" if min(kind, _kind(pattern)) >= 2 else "mode"] = (
            _KINDS[kind],
            _KINDS[_kind(pattern)],
        )
    elif isinstance(pattern, Rule):
        pairs = zip(pattern.numbers().items(), numbers, strict=False)
        changes = {name: (f"{name}={was}", f"{now}") for (name, now), was in pairs if was != now}
    for name, (before, after) in changes.items():
        if f"attention.{name}" not in allowed_changes():
            raise ConfigError(
                f"{key} was saved with {before}, and here it is {after}: use the checkpoint's, "
                f"or set {ALLOW_VARIABLE}=attention.{name}"
            )
