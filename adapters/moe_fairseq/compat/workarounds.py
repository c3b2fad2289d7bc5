"""One patch for each way in which fairseq 0.12.2 fails today. No other package sees them.

The code before `yield` runs before the patched module's own, and the rest after it.
"""

import argparse
import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import queue
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from moe_layers.compat.imports import overlay, replacing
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
    from moe_layers.checkpoint.files import atomic

    manager, save = module.PathManager, module.torch_persistent_save

    def save_whole(content: Any, name: str, async_write: bool = False) -> None:
        if async_write or not manager.supports_rename(name):
            return save(content, name, async_write)
        with atomic.replacing(Path(name)) as draft, draft.open("wb") as file:
            return module.torch.save(content, file)

    def copy_whole(source: str, target: str, overwrite: bool = False) -> Any:
        if not manager.supports_rename(target):
            return manager.copy(source, target, overwrite)
        with atomic.replacing(Path(target)) as draft:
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


@PATCHES.on_import("fairseq.utils")
def plugin_by_name(module: Any) -> Iterator[None]:
    """It looks for `--user-dir moe_fairseq` beside itself, where an editable install has none."""
    yield

    @replacing(module, "import_user_module")
    def import_user_module(stock: Any, args: Any) -> None:
        if getattr(args, "user_dir", None) == "moe_fairseq":
            found = importlib.util.find_spec("moe_fairseq")
            if found and found.origin:
                args = argparse.Namespace(user_dir=str(Path(found.origin).parent))
        stock(args)


def _require_twin(arch: Any) -> None:
    from fairseq.models import ARCH_MODEL_REGISTRY

    if str(arch).startswith("moe_") and arch not in ARCH_MODEL_REGISTRY:
        twins = importlib.import_module("moe_fairseq.model.twins")
        if reason := twins.why_unknown(arch):
            raise twins.ConfigError(reason)


@PATCHES.on_import("fairseq.checkpoint_utils", "fairseq.models")
def plugin_for_checkpoints(module: Any) -> Iterator[None]:
    """A checkpoint that names our model or criterion cannot be opened without `--user-dir`."""
    yield

    def build_model(stock: Any, cfg: Any, *arguments: Any, **options: Any) -> Any:
        _require_twin(getattr(cfg, "_name", None) or getattr(cfg, "arch", None))
        return stock(cfg, *arguments, **options)

    def upgrade(stock: Any, state: dict[str, Any]) -> Any:
        from fairseq.criterions import CRITERION_REGISTRY

        if args := state.get("args"):  # its upgrade looks both up
            _require_twin(getattr(args, "arch", None))
            criterion = getattr(args, "criterion", None)
        else:
            criterion = getattr(getattr(state.get("cfg"), "criterion", None), "_name", None)
        if str(criterion).startswith("moe_") and criterion not in CRITERION_REGISTRY:
            importlib.import_module("moe_fairseq")
        return stock(state)

    if module.__name__ == "fairseq.models":
        replacing(module, "build_model")(build_model)
    else:
        replacing(module, "_upgrade_state_dict")(upgrade)


@PATCHES.on_import("fairseq.criterions", "fairseq.models")
def users_names_first(module: Any) -> Iterator[None]:
    """A user's own `moe_masked_lm` or `moe_roberta` would be a duplicate of our twin."""
    yield

    def vacate(name: str, classes: dict[str, type], *others: dict[str, Any]) -> None:
        if name in classes and classes[name].__module__.startswith("moe_fairseq."):
            for registry in (classes, *others):
                registry.pop(name, None)

    def vacate_architecture(name: str) -> None:
        others = module.ARCH_MODEL_NAME_REGISTRY, module.ARCH_CONFIG_REGISTRY
        vacate(name, module.ARCH_MODEL_REGISTRY, *others)

    def register_criterion(stock: Any, name: str, dataclass: Any = None) -> Any:
        vacate(name, module.CRITERION_REGISTRY, module.CRITERION_DATACLASS_REGISTRY)
        return stock(name, dataclass)

    def register_model(stock: Any, name: str, dataclass: Any = None) -> Any:
        vacate(name, module.MODEL_REGISTRY, module.MODEL_DATACLASS_REGISTRY)
        if name not in module.MODEL_REGISTRY:
            for architecture in module.ARCH_MODEL_INV_REGISTRY.pop(name, ()):
                vacate_architecture(architecture)
        return stock(name, dataclass)

    def register_model_architecture(stock: Any, model_name: str, arch_name: str) -> Any:
        vacate_architecture(arch_name)
        return stock(model_name, arch_name)

    for function in (register_criterion, register_model, register_model_architecture):
        if hasattr(module, function.__name__):
            replacing(module, function.__name__)(function)


@PATCHES.on_import("fairseq.checkpoint_utils")
def converted_speech_models(module: Any) -> Iterator[None]:
    """A converted checkpoint has its dictionaries and its nested configs among its flags."""
    yield
    # Hydra cannot take these as flags.
    groups = {"w2v_args": "model", "eval_wer_config": "task", "inferred_w2v_config": "task"}

    def rebuilt(saved: Any) -> Any:
        from fairseq.data import Dictionary

        if isinstance(saved, list):
            return [*map(rebuilt, saved)]
        vars(dictionary := Dictionary()).update(saved)
        return dictionary

    @replacing(module, "_upgrade_state_dict")
    def upgrade(stock: Any, state: dict[str, Any]) -> Any:
        args = getattr(state.get("args"), "__dict__", {})
        if saved := args.pop("task_dictionaries", None):
            state["task_state"] = {name: rebuilt(one) for name, one in saved.items()}
        nested = {name: args.pop(name) for name in groups if isinstance(args.get(name), dict)}
        state = stock(state)
        for name, config in nested.items():
            setattr(state["cfg"][groups[name]], name, config)
        return state | {"args": None} if nested else state


@PATCHES.on_import("fairseq.modules.transformer_sentence_encoder")
def bert_init_on_meta(module: Any) -> Iterator[None]:
    """It copies each weight to the CPU, and `moe-layers check` builds models without values."""
    yield

    @replacing(module, "init_bert_params")
    def init_bert_params(stock: Any, part: Any) -> None:
        if not any(weight.is_meta for weight in part.parameters()):
            stock(part)


@PATCHES.on_import("fairseq.tasks.denoising")
def denoising_flags(module: Any) -> Iterator[None]:
    """The task and BART both define `--max-source-positions` and `--max-target-positions`."""
    yield
    add = module.DenoisingTask.add_args

    def add_in_place_of_the_models(parser: Any) -> None:
        group = getattr(parser, "_optionals", parser)
        handler, group.conflict_handler = group.conflict_handler, "resolve"
        try:
            add(parser)
        finally:
            group.conflict_handler = handler

    module.DenoisingTask.add_args = staticmethod(add_in_place_of_the_models)


@PATCHES.on_import("fairseq.tasks.translation_from_pretrained_bart")
def mbart_translation(module: Any) -> Iterator[None]:
    """The task reads `self.args`, which nothing sets, and its BLEU counts the language's tag."""
    yield

    @replacing(module.TranslationFromPretrainedBARTTask, "__init__")
    def build(stock: Any, task: Any, args: Any, *arguments: Any, **options: Any) -> None:
        task.args = args
        stock(task, args, *arguments, **options)

    @replacing(module.TranslationFromPretrainedBARTTask, "_inference_with_bleu")
    def score_without_tag(stock: Any, task: Any, *arguments: Any, **options: Any) -> Any:
        symbols = task.tgt_dict
        tag = symbols.index(f"[{task.cfg.target_lang}]")
        symbols.string = functools.partial(symbols.string, extra_symbols_to_ignore={tag})
        try:
            return stock(task, *arguments, **options)
        finally:
            del symbols.string


@PATCHES.on_import("fairseq.tasks.sentence_ranking")
def ranking_criterion(module: Any) -> Iterator[None]:
    """The task insists on the name of the stock criterion."""
    yield
    set_up = module.SentenceRankingTask.setup_task.__func__

    def set_up_for_the_twin_too(cls: type, args: Any, **options: Any) -> Any:
        if args.criterion == "moe_sentence_ranking":
            args = argparse.Namespace(**vars(args) | {"criterion": "sentence_ranking"})
        return set_up(cls, args, **options)

    module.SentenceRankingTask.setup_task = classmethod(set_up_for_the_twin_too)


@PATCHES.on_import(
    "fairseq.tasks.translation_multi_simple_epoch",
    "fairseq.tasks.speech_to_text",
    "fairseq.tasks.speech_to_speech",
)
def allowed_tokens(module: Any) -> Iterator[None]:
    """`from_pretrained(...).translate()` passes an argument that these tasks do not take."""
    yield

    def build_generator(
        stock: Any, task: Any, *arguments: Any, prefix_allowed_tokens_fn: Any = None, **options: Any
    ) -> Any:
        from fairseq import search

        generator = stock(task, *arguments, **options)
        if allowed := prefix_allowed_tokens_fn:
            if type(getattr(generator, "search", None)) is not search.BeamSearch:
                raise ValueError("prefix_allowed_tokens_fn needs plain beam search: drop one")
            generator.search = search.PrefixConstrainedBeamSearch(task.target_dictionary, allowed)
        return generator

    for task in vars(module).values():
        is_own = isinstance(task, type) and task.__module__ == module.__name__
        build = vars(task).get("build_generator") if is_own else None
        if build and "prefix_allowed_tokens_fn" not in inspect.signature(build).parameters:
            replacing(task, "build_generator")(build_generator)


@PATCHES.on_import("fairseq.distributed.utils")
def gathering_on_cpu(module: Any) -> Iterator[None]:
    """The logs of wav2vec and HuBERT are gathered through a buffer on the GPU."""
    yield
    torch = module.torch

    @replacing(module, "all_gather_list")
    def all_gather_list(stock: Any, data: Any, group: Any = None, max_size: int = 16384) -> Any:
        if not torch.cuda.is_available():
            ranks = module.get_world_size(module.get_global_group() if group is None else group)
            kept = module.all_gather_list  # where the stock function looks for its buffers
            kept._buffer = torch.empty(ranks * max_size, dtype=torch.uint8)
            kept._cpu_buffer = torch.empty(max_size, dtype=torch.uint8)
        return stock(data, group, max_size)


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
