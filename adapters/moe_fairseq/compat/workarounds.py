"""One patch for each way in which fairseq 0.12.2 fails today. No other package sees them.

The code before `yield` runs before the patched module's own, and the rest after it.
"""

import argparse
import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import queue
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from moe_layers.compat.imports import overlay
from moe_layers.compat.registry import patches_of

PATCHES = patches_of("fairseq")


@PATCHES.on_import("fairseq.dataclass.configs", "fairseq.models.transformer.transformer_config")
def mutable_defaults(module: Any) -> Iterator[None]:
    """Python 3.11 refuses an unhashable default, and these configs are each other's defaults."""
    plain: Any = dataclasses.dataclass

    def hashable(cls: Any = None, /, **options: Any) -> Any:
        made = plain(cls, **options)
        if cls is not None and cls.__module__ == module.__name__:
            made.__hash__ = object.__hash__
        return made

    dataclasses.dataclass = hashable
    try:
        yield
    finally:
        dataclasses.dataclass = plain


@PATCHES.on_import("fairseq.checkpoint_utils")
def checkpoint_classes(module: Any) -> Iterator[None]:
    """torch's safe loader stays on, and learns the few classes that fairseq's checkpoints hold."""
    yield
    torch = module.torch

    def load(*arguments: Any, **options: Any) -> Any:
        import numpy as np
        from fairseq.data import Dictionary

        number_types = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
        rebuilders = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
        classes = {argparse.Namespace, Dictionary, np.ndarray, np.dtype, *number_types, *rebuilders}
        new = classes - set(torch.serialization.get_safe_globals())
        with torch.serialization.safe_globals(list(new)):
            return torch.load(*arguments, **options)

    module.torch = overlay(torch, load=load)


@PATCHES.on_import("fairseq.checkpoint_utils")
def atomic_checkpoints(module: Any) -> Iterator[None]:
    """It copies a new checkpoint over the last in place, and retries a write into the same file."""
    yield
    from moe_layers.checkpoint.files.atomic import replacing

    manager, save = module.PathManager, module.torch_persistent_save

    def save_whole(content: Any, name: str, async_write: bool = False) -> None:
        if async_write or not manager.supports_rename(name):
            return save(content, name, async_write)
        with replacing(Path(name)) as draft, draft.open("wb") as file:
            return module.torch.save(content, file)

    def copy_whole(source: str, target: str, overwrite: bool = False) -> Any:
        if not manager.supports_rename(target):
            return manager.copy(source, target, overwrite)
        with replacing(Path(target)) as draft:
            return shutil.copyfile(source, draft)

    module.torch_persistent_save = save_whole
    module.PathManager = type("PathManager", (manager,), {"copy": staticmethod(copy_whole)})


@PATCHES.on_import("fairseq.distributed.utils")
def broadcast_objects(module: Any) -> Iterator[None]:
    """What the job's own rank 0 broadcasts is no file, and needs no safe loader."""
    yield
    load = functools.partial(module.torch.load, weights_only=False)
    module.torch = overlay(module.torch, load=load)


@PATCHES.on_import("fairseq.modules.transformer_layer")
def encoder_fast_path(module: Any) -> Iterator[None]:
    """It calls a private torch function whose arguments have changed."""
    yield
    layer = module.TransformerEncoderLayerBase
    build = layer.__init__

    @functools.wraps(build)
    def build_without_fast_path(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self.can_use_fastpath = False

    layer.__init__ = build_without_fast_path


@PATCHES.on_import(
    "fairseq.modules.transformer_layer", "fairseq.models.transformer.transformer_encoder"
)
def torch_version_suffix(module: Any) -> Iterator[None]:
    """fairseq calls `int` on each part of versions such as NVIDIA's 2.9.0a0+50eac81."""
    yield
    version = str(module.torch.__version__).partition("+")[0]
    release = re.match(r"\d+\.\d+\.\d+", version)
    if release and release[0] != version:
        module.torch = overlay(module.torch, __version__=release[0])


@PATCHES.on_import(
    "fairseq.data.data_utils",
    "fairseq.data.language_pair_dataset",
    "fairseq.data.token_block_dataset",
    "fairseq.modules.dynamic_crf_layer",
)
def numpy_aliases(module: Any) -> Iterator[None]:
    """Names that numpy 2 has dropped."""
    yield
    np = module.np

    def percentile(*arguments: Any, interpolation: str = "linear", **options: Any) -> Any:
        return np.percentile(*arguments, method=interpolation, **options)

    compat = SimpleNamespace(long=int)
    module.np = overlay(np, int=int, float=float, compat=compat, percentile=percentile)


@PATCHES.on_import("fairseq.options")
def bf16_without_tpu(module: Any) -> Iterator[None]:
    """`--bf16` implies `--tpu`."""
    yield
    parse = module.parse_args_and_arch

    @functools.wraps(parse)
    def parse_without_tpu(parser: Any, input_args: Any = None, *rest: Any, **options: Any) -> Any:
        parsed = parse(parser, input_args, *rest, **options)
        args = parsed[0] if isinstance(parsed, tuple) else parsed
        asked = "--tpu" in (sys.argv if input_args is None else input_args)
        if getattr(args, "bf16", False) and not asked and not importlib.util.find_spec("torch_xla"):
            args.tpu = False
        return parsed

    module.parse_args_and_arch = parse_without_tpu


@PATCHES.on_import("fairseq.optim.fp16_optimizer")
def fp16_on_cpu(module: Any) -> Iterator[None]:
    """The flat fp32 copy of the weights is kept by CUDA device."""
    yield
    build = module.FP16Optimizer.build_optimizer.__func__

    def build_unflattened(cls: type, cfg: Any, params: list[Any], **options: Any) -> Any:
        if not any(param.is_cuda for param in params):
            cfg.common.fp16_no_flatten_grads = True
        return build(cls, cfg, params, **options)

    module.FP16Optimizer.build_optimizer = classmethod(build_unflattened)


@PATCHES.on_import("fairseq.trainer")
def overflow_on_cpu(module: Any) -> Iterator[None]:
    """After an fp16 overflow the trainer calls `torch.tensor(0.0).cuda()`."""
    yield
    torch = module.torch

    def tensor(*arguments: Any, **options: Any) -> Any:
        made = torch.tensor(*arguments, **options)
        if not torch.cuda.is_available():
            made.cuda = made.detach
        return made

    module.torch = overlay(torch, tensor=tensor)


def model_and_criterion(arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """The two modules among a trainer's `arguments` and `options`; None for one that is missing."""
    torch = sys.modules["torch"]
    named = (options.get("model"), options.get("criterion"))
    # By type, since a subclass may order its arguments as it likes.
    modules = [one for one in (*arguments, *named) if isinstance(one, torch.nn.Module)]
    model, criterion, *_ = *modules, None, None
    return model, criterion


@PATCHES.on_import("fairseq.trainer")
def plugin_on_demand(module: Any) -> Iterator[None]:
    """A `--user-dir` may use our layers and never import the plugin, which has their trainer."""
    yield

    def new(cls: Any, *arguments: Any, **options: Any) -> Any:
        model, _ = model_and_criterion(arguments, options)
        if model is not None and "moe_fairseq" not in sys.modules:
            kinds = {kind for part in model.modules() for kind in type(part).__mro__}
            if any(kind.__module__.startswith("moe_layers.") for kind in kinds):
                importlib.import_module("moe_fairseq")  # which replaces this function
                return module.Trainer.__new__(cls, *arguments, **options)
        return object.__new__(cls)

    module.Trainer.__new__ = new


@PATCHES.on_import("fairseq.models.distributed_fairseq_model")
def pytorch_ddp_on_cpu(module: Any) -> Iterator[None]:
    """It names a GPU to `DistributedDataParallel` even for a model on the CPU."""
    yield
    wrap = module.DistributedDataParallel

    def wrap_on_its_device(module: Any, **options: Any) -> Any:
        if next(module.parameters()).is_cpu:
            options |= {"device_ids": None, "output_device": None}
        return wrap(module, **options)

    module.DistributedDataParallel = wrap_on_its_device


@PATCHES.on_import("fairseq.data.iterators")
def prefetch_at_exit(module: Any) -> Iterator[None]:
    """A thread that is still reading batches when Python exits aborts the finished process."""
    yield
    consumer, exiting = module.BackgroundConsumer, threading.Event()
    build = consumer.__init__

    def until_exit(source: Any) -> Iterator[Any]:
        for batch in source:
            if exiting.is_set():
                return
            yield batch

    def build_stoppable(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self._source = until_exit(self._source)

    def stop_all() -> None:
        exiting.set()
        for thread in (thread for thread in threading.enumerate() if isinstance(thread, consumer)):
            with contextlib.suppress(queue.Empty):
                while True:  # it may be waiting for room
                    thread._queue.get_nowait()
            thread.join(1)

    consumer.__init__ = build_stoppable
    atexit.register(stop_all)
