"""Compatibility patches by name, with their off switch. There is one registry for each library.

`MOE_LAYERS_SKIP_PATCHES` takes names, separated by commas, or `all`; `MOE_LAYERS_SKIP_CURES` is
another name for it. An essential patch is one without which our layers would train or resume
wrongly. `all` leaves those on, and naming one gives a warning.

fairseq's start-up hook imports this module, so it must not import torch.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, ParamSpec

from moe_layers.compat.imports import wrap_imports

SKIP_VARIABLES = ("MOE_LAYERS_SKIP_PATCHES", "MOE_LAYERS_SKIP_CURES")

P = ParamSpec("P")


class Patch(NamedTuple):
    """One entry of a registry."""

    function: Callable[..., Any]
    essential: bool = False
    modules: tuple[str, ...] = ()  # those whose import it wraps


class Registry:
    """The patches of one library. Its decorators register a function under the function's name."""

    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.applied: set[str] = set()
        self._wraps_imports = False

    def enabled(self) -> list[str]:
        """The names of the patches that are not switched off."""
        listed = ",".join(os.environ.get(variable, "") for variable in SKIP_VARIABLES)
        skipped = {name.strip() for name in listed.split(",")}
        return [
            name
            for name, patch in self.patches.items()
            if name not in skipped and (patch.essential or "all" not in skipped)
        ]

    def _admit(self, name: str) -> bool:
        if name in self.enabled():
            self.applied.add(name)
            return True
        if self.patches[name].essential:
            warnings.warn(
                f"moe-layers: the patch {name} is switched off, so results may be wrong: "
                f"remove it from {' and '.join(SKIP_VARIABLES)}",
                stacklevel=1,
            )
        return False

    def permanent(
        self, *, essential: bool = False, once: bool = True
    ) -> Callable[[Callable[P, None]], Callable[P, None]]:
        """Decorates a function that applies a patch. While the patch is off, a call does nothing.

        Args:
            essential: Whether `all` leaves it on.
            once: Whether calls after the first do nothing. False for a patch of its argument.
        """

        def register(function: Callable[P, None]) -> Callable[P, None]:
            name = function.__name__
            self.patches[name] = Patch(function, essential)

            @functools.wraps(function)
            def apply(*arguments: P.args, **options: P.kwargs) -> None:
                if not (once and name in self.applied) and self._admit(name):
                    function(*arguments, **options)

            return apply

        return register

    def scoped(
        self, *, essential: bool = False
    ) -> Callable[[Callable[P, Iterator[None]]], Callable[P, AbstractContextManager[None]]]:
        """Decorates a generator that patches, yields and undoes. The result is a context manager.

        Args:
            essential: Whether `all` leaves it on.
        """

        def register(
            function: Callable[P, Iterator[None]],
        ) -> Callable[P, AbstractContextManager[None]]:
            name, context = function.__name__, contextlib.contextmanager(function)
            self.patches[name] = Patch(context, essential)

            @functools.wraps(function)
            def enter(*arguments: P.args, **options: P.kwargs) -> AbstractContextManager[None]:
                if not self._admit(name):
                    return contextlib.nullcontext()
                return context(*arguments, **options)

            return enter

        return register

    def on_import(self, *modules: str) -> Callable[[Callable[[Any], Iterator[None]]], None]:
        """Decorates a generator that takes a module, and yields where the module's code runs.

        Args:
            modules: The full names of the modules. See `wrap_imports`.
        """

        def register(function: Callable[[Any], Iterator[None]]) -> None:
            context = contextlib.contextmanager(function)
            self.patches[function.__name__] = Patch(context, modules=modules)

        return register

    def wrap_imports(self) -> None:
        """Apply the `on_import` patches to the modules that are imported from now on."""
        if not self._wraps_imports:
            self._wraps_imports = True
            wrap_imports(lambda module: bool(self._names_for(module)), self._around_import)

    def _names_for(self, module: str) -> list[str]:
        return [name for name, patch in self.patches.items() if module in patch.modules]

    @contextlib.contextmanager
    def _around_import(self, module: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in filter(self._admit, self._names_for(module.__name__)):
                stack.enter_context(self.patches[name].function(module))
            yield


@functools.cache
def patches_of(library: str) -> Registry:
    """The process's one registry for `library`, such as "torch", "fairseq" or "megatron"."""
    return Registry()
