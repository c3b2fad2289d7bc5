"""Makes the official fairseq 0.12.2 run on today's Python, torch and numpy, its files unedited.

Each cure wraps the import of the fairseq modules that it mends, and no other package sees it.
This package is also loaded outside `moe_fairseq` (see `bootstrap.py`), so its imports are relative.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from .cures import CURES, Cure


class _CuringLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, cures: list[Cure]) -> None:
        super().__init__(name, path)
        self._cures = cures

    def exec_module(self, module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            for cure in self._cures:
                stack.enter_context(cure.around_import(module))
            super().exec_module(module)


class _CuringFinder:
    cures_fairseq = True

    def __init__(self, cures: list[Cure]) -> None:
        self._cures = cures

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        cures = [cure for cure in self._cures if name in cure.modules]
        spec = PathFinder.find_spec(name, path) if cures else None
        if spec is not None and spec.origin is not None:
            spec.loader = _CuringLoader(name, spec.origin, cures)
        return spec


def active_cures() -> list[str]:
    skipped = os.environ.get("MOE_LAYERS_SKIP_CURES", "").split(",")
    return [name for name in CURES if not {name, "all"} & {*skipped}]


def install() -> None:
    """Cure the fairseq modules that are imported from now on."""
    cures = [CURES[name] for name in active_cures()]
    if not cures or any(hasattr(finder, "cures_fairseq") for finder in sys.meta_path):
        return
    # A new list: the import that called us is iterating over the old one.
    sys.meta_path = [_CuringFinder(cures), *sys.meta_path]
