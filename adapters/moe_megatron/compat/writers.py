"""The helper processes with which Megatron, before 0.21, writes a checkpoint."""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import threading
import time
from multiprocessing import context
from typing import Any

from moe_layers.compat.imports import overlay
from moe_layers.compat.registry import patches_of

PATCHES = patches_of("megatron")

_STRATEGIES = "megatron.core.dist_checkpointing.strategies"
_POLL_SECONDS = 0.2


def _modules(*names: str) -> list[Any]:
    """Those that this version of Megatron has, and that start processes."""
    specs = [importlib.util.find_spec(f"{_STRATEGIES}.{name}") for name in names]
    modules = [importlib.import_module(spec.name) for spec in specs if spec]
    return [module for module in modules if hasattr(module, "mp")]


def _exit_without_parent() -> None:
    # Not the parent's sentinel: whatever else the parent has forked keeps that pipe open.
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == parent.pid:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


class _EndsWithParent(multiprocessing.process.BaseProcess):
    def run(self) -> None:
        threading.Thread(target=_exit_without_parent, daemon=True).start()
        super().run()


class _Forked(_EndsWithParent, context.ForkProcess):
    pass


class _Spawned(_EndsWithParent, context.SpawnProcess):
    pass


class _ForkContext(context.ForkContext):
    Process = _Forked


class _SpawnContext(context.SpawnContext):
    Process = _Spawned


@PATCHES.permanent()
def checkpoint_writer() -> None:
    """It spawns a helper, which would import the script again, without our patches."""
    for module in _modules("filesystem_async"):
        fork = functools.partial(module.mp.get_context, "fork")
        module.mp = overlay(module.mp, get_context=lambda _=None, fork=fork: fork())


@PATCHES.permanent()
def writer_lifetime() -> None:
    """They outlive a rank that is killed, and go on writing into the next run's checkpoint."""
    contexts = {"fork": _ForkContext(), "spawn": _SpawnContext()}
    for module in _modules("filesystem_async", "async_utils"):

        def get_context(method: str, stock: Any = module.mp.get_context) -> Any:
            return contexts[stock(method).get_start_method()]

        module.mp = overlay(module.mp, get_context=get_context)
