"""Cures inside Megatron's own modules."""

import importlib
import importlib.util
import multiprocessing
import subprocess
import sysconfig
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from moe_megatron.compat.registry import When, cure


def _module(name: str) -> Any:
    return importlib.import_module(f"megatron.{name}")


@cure(When.ON_CPU)
def compiled_fusions() -> None:
    """Megatron compiles its elementwise fusions, which on a CPU takes minutes and a compiler."""
    plain = torch.compile

    def compile_unless_megatrons(function: Any = None, **options: Any) -> Any:
        if getattr(function, "__module__", "").startswith("megatron."):
            return function
        return plain(function, **options)

    torch.compile = compile_unless_megatrons  # type: ignore[assignment]


@cure(When.ON_CPU)
def random_state_tracker() -> None:
    """Its setter waits for CUDA to start, and it warns whenever the CPU's state moves."""
    random = _module("core.tensor_parallel.random")
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    random.logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


@cure(When.ON_CPU)
def rotary_device() -> None:
    """0.21's rotary embedding asks for `torch.device("cuda", current_device())`."""
    rotary = _module("core.models.common.embeddings.rotary_pos_embedding")
    rotary.torch = view = ModuleType("torch")
    vars(view).update(vars(torch), device=lambda *_: torch.device("cpu"))


@cure(When.ON_CPU)
def checkpoint_writer() -> None:
    """It spawns a helper, which would import the script again, without these cures."""
    name = "core.dist_checkpointing.strategies.filesystem_async"  # gone in 0.21
    if importlib.util.find_spec(f"megatron.{name}") and hasattr(writer := _module(name), "mp"):
        fork = multiprocessing.get_context("fork")
        writer.mp = SimpleNamespace(**vars(writer.mp) | {"get_context": lambda _=None: fork})


@cure(When.ALWAYS)
def router_without_transformer_engine() -> None:
    """0.16's own router uses a name that is defined only when Transformer Engine is there."""
    vars(_module("core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)


@cure(When.ALWAYS)
def own_experts_with_biases() -> None:
    """Megatron's own experts add their bias in place to a view, which autograd forbids."""
    layers = _module("core.tensor_parallel.layers")
    reduce = layers.reduce_from_tensor_model_parallel_region

    def reduce_unless_alone(tensor: torch.Tensor, group: Any = None, **options: Any) -> Any:
        alone = group is not None and group.size() == 1
        return tensor if alone else reduce(tensor, group=group, **options)

    layers.reduce_from_tensor_model_parallel_region = reduce_unless_alone


@cure(When.FOR_SCRIPT_ON_CPU)
def training_start_up() -> None:
    """`megatron.training` builds CUDA extensions and warms up CUDA kernels."""
    if importlib.util.find_spec("megatron.training") is None:
        return
    initialize = _module("training.initialize")
    initialize._warmup_jit_function = lambda *_, **__: None

    def build_dataset_helpers() -> None:
        built = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
        if torch.distributed.get_rank() == 0 and not built:
            # The Makefile would ask python3-config, which a virtual environment does not have.
            suffix = f"LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')}"
            subprocess.run(["make", "-C", _module("core.datasets").__path__[0], suffix], check=True)
        torch.distributed.barrier()
        importlib.invalidate_caches()

    initialize._compile_dependencies = build_dataset_helpers
