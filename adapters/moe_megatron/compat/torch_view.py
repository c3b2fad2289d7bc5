"""The `torch` that Megatron and its script import on a CPU. Everyone else imports the real one.

torch knows its own functions by identity: with a wrapper in place of `torch.empty`,
`with torch.device("meta")` does nothing, and transformers silently loads wrong weights.
"""

import builtins
import contextlib
import functools
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from moe_layers.compat.imports import overlay, wrap_imports

# Megatron 0.21 looks a checkpoint's dtypes up in `vars(torch)`.
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
TORCH = overlay(torch, cuda=overlay(torch.cuda, random=overlay(torch.cuda.random)), **_DTYPES)


def change(view: Any, **members: Any) -> None:
    """Set `members` on `view`, which is `TORCH`, `TORCH.cuda` or `TORCH.cuda.random`."""
    _show_to_megatron()
    vars(view).update(members)


def script_globals(script: Path) -> dict[str, Any]:
    """Show `TORCH` to a script and to the modules in its folder, if a patch has changed it.

    Returns:
        The globals to start the script with.
    """
    if not _show_to_megatron.cache_info().currsize:
        return {}
    folder = script.resolve().parent
    neighbours = {path.stem for path in folder.iterdir()} - sys.modules.keys()

    def lies_beside(name: str) -> bool:
        package = name.partition(".")[0]
        # An installed package wins over a folder of data that has its name.
        spec = PathFinder.find_spec(package) if package in neighbours else None
        return spec is not None and spec.origin in (
            None,
            str(folder / f"{package}.py"),
            str(folder / package / "__init__.py"),
        )

    wrap_imports(lies_beside, _importing_the_view)
    return _globals()


def _import(*arguments: Any, **options: Any) -> Any:
    module = builtins.__import__(*arguments, **options)
    return TORCH if module is torch else TORCH.cuda if module is torch.cuda else module


def _globals() -> dict[str, Any]:
    """A module's `import` statements call the `__import__` of its own builtins."""
    return {"__builtins__": vars(builtins) | {"__import__": _import}}


@contextlib.contextmanager
def _importing_the_view(module: ModuleType) -> Iterator[None]:
    vars(module).update(_globals())
    yield


def _is_megatrons(name: str) -> bool:
    return name.startswith("megatron.")


@functools.cache
def _show_to_megatron() -> None:
    wrap_imports(_is_megatrons, _importing_the_view)
    for name, module in list(sys.modules.items()):  # those that are imported already
        if _is_megatrons(name) and vars(module).get("torch") is torch:
            vars(module)["torch"] = TORCH
