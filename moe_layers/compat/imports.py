"""The ways to change what a library sees: overlays, replaced functions and import hooks."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

AroundImport = Callable[[ModuleType], AbstractContextManager[None]]


def overlay(library: Any, **changes: Any) -> Any:
    """A stand-in for a module, to hand to one of its users. The module itself is unchanged.

    Args:
        library: The module that supplies every attribute which is not in `changes`.
        changes: The attributes that differ.
    """
    view = ModuleType(library.__name__)
    vars(view).update(changes, __getattr__=functools.partial(getattr, library))
    return view


def replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates the replacement of `owner.name`, which takes the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(lambda *a, **k: replacement(original, *a, **k))
        setattr(owner, name, wrapper)

    return install


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, arounds: Sequence[AroundImport]) -> None:
        super().__init__(name, path)
        self._arounds = arounds

    def exec_module(self, module: ModuleType) -> None:
        with ExitStack() as stack:
            for around in self._arounds:
                stack.enter_context(around(module))
            super().exec_module(module)


class _Finder:
    def __init__(self, selects: Callable[[str], bool], around: AroundImport) -> None:
        self._selects, self._around = selects, around

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self._selects(name) else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        # Only the first finder is asked, so it acts for all.
        finders = [one for one in sys.meta_path if isinstance(one, _Finder)]
        arounds = [one._around for one in finders if one._selects(name)]
        spec.loader = _Loader(name, spec.loader.path, arounds)
        return spec


def wrap_imports(selects: Callable[[str], bool], around: AroundImport) -> None:
    """From now on, run the selected modules' code inside a context.

    Args:
        selects: Says from a module's full name whether it is wrapped.
        around: Gives the context for a module, which is still empty when the context is entered.
    """
    # A new list: an import that is under way may be iterating over the old one.
    sys.meta_path = [_Finder(selects, around), *sys.meta_path]


def when_imported(name: str, change: Callable[[ModuleType], None]) -> None:
    """Change a module now, or right after its import if that is still to come.

    Args:
        name: The module's full name.
        change: Takes the module.
    """

    @contextmanager
    def around(module: ModuleType) -> Iterator[None]:
        yield
        change(module)

    if name in sys.modules:
        change(sys.modules[name])
    else:
        wrap_imports(name.__eq__, around)
