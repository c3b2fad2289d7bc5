"""Patches that let `fairseq-generate` split experts over ranks. Other runs see none."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from fairseq import checkpoint_utils, tasks

from moe_layers.compat.imports import overlay, when_imported
from moe_layers.compat.registry import patches_of

PATCHES = patches_of("fairseq")
_PROGRAM = "fairseq_cli.generate"


@PATCHES.permanent()
def split_generation(parse: Callable[..., Any], run: Callable[..., Any]) -> None:
    """fairseq-generate takes no flags from a plugin, and never starts a process group.

    Args:
        parse: Takes the stock `parse_args_and_arch` and the parser, and returns the arguments.
        run: Takes the stock `main` and `_main`, and the arguments.
    """

    def change(module: Any) -> None:
        stock = module.options  # looked up at the call: the patch `command_line` may come later
        parsing = functools.partial(parse, lambda *given: stock.parse_args_and_arch(*given))
        module.options = overlay(stock, parse_args_and_arch=parsing)
        module.main = functools.partial(run, module.main, module._main)

    started = sys.modules["__main__"]
    if getattr(getattr(started, "__spec__", None), "name", None) == _PROGRAM:  # by `python -m`
        change(started)
    when_imported(_PROGRAM, change)


@PATCHES.scoped()
def mapped_checkpoints() -> Iterator[None]:
    """Every rank would read the whole checkpoint into memory: all experts, and the optimizer."""
    torch = checkpoint_utils.torch

    def load(file: Any, **options: Any) -> Any:
        return torch.load(file.name, mmap=True, **options)

    with mock.patch.object(checkpoint_utils, "torch", overlay(torch, load=load)):
        yield


@PATCHES.scoped()
def shared_batches(share: Callable[[Any], Any]) -> Iterator[None]:
    """Every rank would search every batch.

    Args:
        share: Takes each task that is set up within the context, and returns an object whose
            `get_batch_iterator` and `inference_step` replace the task's.
    """
    setup = tasks.setup_task

    def setup_sharing(*arguments: Any, **options: Any) -> Any:
        shared = share(task := setup(*arguments, **options))
        task.get_batch_iterator = shared.get_batch_iterator
        task.inference_step = shared.inference_step
        return task

    with mock.patch.object(tasks, "setup_task", setup_sharing):
        yield
