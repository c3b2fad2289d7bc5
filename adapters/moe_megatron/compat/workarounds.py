"""Patches of Megatron's own modules, for machines without CUDA, Transformer Engine or Apex."""

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import sysconfig
import typing
import warnings
from typing import Any
from unittest import mock

import torch
import typing_extensions

from moe_layers.compat.imports import overlay, replacing, when_imported
from moe_layers.compat.registry import patches_of
from moe_megatron.compat.torch_view import TORCH, change

PATCHES = patches_of("megatron")


def _module(name: str) -> Any:
    return importlib.import_module(f"megatron.{name}")


@PATCHES.permanent()
def typing_override() -> None:
    """0.21 imports `typing.override`, which Python 3.11 lacks."""
    vars(typing).setdefault("override", typing_extensions.override)


@PATCHES.permanent()
def muon_package() -> None:
    """emerging-optimizers 0.3, the only release on PyPI, is too new for 0.16 and too old for 0.21.

    They differ in the names of two arguments and of a module.
    """

    def rename(owner: Any, function: str, old: str, new: str) -> None:
        @replacing(owner, function)
        def renamed(stock: Any, *arguments: Any, **options: Any) -> Any:
            return stock(*arguments, **{new if k == old else k: v for k, v in options.items()})

    def fit(optimizers: Any) -> None:
        if importlib.metadata.version("emerging-optimizers").startswith("0.3."):
            rename(optimizers.OrthogonalizedOptimizer, "__init__", "use_nesterov", "nesterov")
            rename(optimizers.muon_utils, "newton_schulz_tp", "mode", "tp_mode")
            soap = importlib.import_module("emerging_optimizers.soap")
            sys.modules["emerging_optimizers.legacy_soap"] = soap

    when_imported("emerging_optimizers.orthogonalized_optimizers", fit)


@PATCHES.permanent()
def warning_prefixes() -> None:
    """0.21 gives `warnings.warn` an argument that Python 3.11 lacks."""

    def warn(*arguments: Any, skip_file_prefixes: Any = (), **options: Any) -> None:
        warnings.warn(*arguments, **options)

    for name in ("process_groups_config", "models.common.language_module.language_module"):
        _module(f"core.{name}").warnings = overlay(warnings, warn=warn)


@PATCHES.permanent()
def cuda_only_libraries() -> None:
    """Megatron takes its last norm and its Adam from these if they import, and they need a GPU."""
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@PATCHES.permanent()
def compiled_fusions() -> None:
    """Megatron compiles its elementwise fusions, which on a CPU takes minutes and a compiler."""

    def compile_unless_megatrons(function: Any = None, **options: Any) -> Any:
        if getattr(function, "__module__", "").startswith("megatron."):
            return function
        return torch.compile(function, **options)

    change(TORCH, compile=compile_unless_megatrons)


@PATCHES.permanent()
def random_state_tracker() -> None:
    """Its setter waits for CUDA to start, and it warns whenever the CPU's state moves."""
    random = _module("core.tensor_parallel.random")
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    random.logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


@PATCHES.permanent()
def rotary_device() -> None:
    """0.21's rotary embedding asks for `torch.device("cuda", current_device())`."""
    rotary = _module("core.models.common.embeddings.rotary_pos_embedding")
    rotary.torch = overlay(TORCH, device=lambda *_: torch.device("cpu"))


@PATCHES.permanent()
def pipeline_sends() -> None:
    """The schedule frees an output while it is being sent. NCCL keeps the memory; gloo does not."""
    p2p = _module("core.pipeline_parallel.p2p_communication")
    start = p2p._p2p_ops

    @functools.wraps(start)
    def send_aliases(**options: Any) -> Any:
        for name in ("tensor_send_next", "tensor_send_prev"):
            if options[name] is not None:
                options[name] = options[name].detach()
        return start(**options)

    p2p._p2p_ops = send_aliases


@PATCHES.permanent()
def all_to_all_sizes() -> None:
    """Its dispatcher makes arrays of CUDA tensors alone, and torch takes no tensor as sizes."""

    def on_the_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return value.numpy() if as_numpy and torch.is_tensor(value) else value

    _module("core.transformer.moe.token_dispatcher").maybe_move_tensor_to_cpu = on_the_host


@PATCHES.permanent()
def router_without_transformer_engine() -> None:
    """0.16's own router uses a name that is defined only when Transformer Engine is there."""
    vars(_module("core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)


@PATCHES.permanent()
def classes_without_transformer_engine() -> None:
    """They are mocks or None, on which `isinstance` fails in latent attention and MTP."""
    for name in ("transformer.multi_latent_attention", "tensor_parallel.inference_layers"):
        members = vars(_module(f"core.{name}"))
        for key, member in members.items():
            if key.endswith(("Linear", "Tensor")) and isinstance(member, mock.Mock | None):
                members[key] = type(key, (), {})


@PATCHES.permanent()
def recompute_without_transformer_engine() -> None:
    """Before 0.21, recomputing a norm takes `fp8=False` for fp8, and asks Transformer Engine."""
    random = _module("core.tensor_parallel.random")
    build = random.CheckpointWithoutOutput.__init__

    def build_without_fp8(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self.fp8 = False

    if not random.HAVE_TE:
        random.CheckpointWithoutOutput.__init__ = build_without_fp8


@PATCHES.permanent()
def own_experts_with_biases() -> None:
    """Megatron's own experts add their bias in place to a view, which autograd forbids."""
    layers = _module("core.tensor_parallel.layers")
    reduce = layers.reduce_from_tensor_model_parallel_region

    def reduce_unless_alone(tensor: torch.Tensor, group: Any = None, **options: Any) -> Any:
        alone = group is not None and group.size() == 1
        return tensor if alone else reduce(tensor, group=group, **options)

    layers.reduce_from_tensor_model_parallel_region = reduce_unless_alone


@PATCHES.permanent()
def torch_norm_under_sequence_parallelism() -> None:
    """The fallback for Apex's norm refuses it, yet only needs its gradients summed."""
    wrapper = _module("core.transformer.torch_norm").WrappedTorchNorm
    build = wrapper.__new__

    def build_and_mark(cls: type, config: Any, *arguments: Any, **options: Any) -> Any:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = build(cls, plain, *arguments, **options)
        for weight in norm.parameters():
            weight.sequence_parallel = config.sequence_parallel
        return norm

    wrapper.__new__ = build_and_mark


@PATCHES.permanent()
def distributed_optimizer_steps() -> None:
    """With torch's own Adam, which counts steps per parameter, it cannot resume.

    It asks for the count before there is one. Then it gives all parameters one shared counter,
    which each of them advances, so that Adam's bias correction silently goes wrong.
    """
    module = _module("core.optimizer.distrib_optimizer")
    if module.HAVE_APEX_OR_TE:
        return
    owner = module.DistributedOptimizer
    save, load, get = (
        owner.state_dict,
        owner.load_state_dict,
        owner._get_main_param_and_optimizer_states,
    )

    def save_even_before_a_step(self: Any) -> Any:
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                if not self.optimizer.state[weight]:
                    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                    self.optimizer.state[weight].update(moments, step=torch.zeros(()))
        return save(self)

    def load_with_own_counters(self: Any, state: Any) -> None:
        load(self, state)
        for of_weight in self.optimizer.state.values():
            of_weight["step"] = of_weight["step"].clone()

    def get_without_counter(self: Any, weight: Any) -> Any:
        return {name: tensor for name, tensor in get(self, weight).items() if name != "step"}

    def set_without_counter(self: Any, weight: Any, tensors: Any) -> None:
        for name, tensor in get_without_counter(self, weight).items():
            tensor.copy_(tensors[name])

    owner.state_dict, owner.load_state_dict = save_even_before_a_step, load_with_own_counters
    owner._get_main_param_and_optimizer_states = get_without_counter
    owner._set_main_param_and_optimizer_states = torch.no_grad()(set_without_counter)


def script_lacks_prediction_with_a_spec() -> bool:
    """Whether this version's stock script needs `prediction_with_a_spec`."""
    return bool(_module("core").__version__.startswith(("0.16.", "0.17.", "0.18.")))


@PATCHES.permanent()
def prediction_with_a_spec() -> None:
    """With `--spec`, the script reads an unset variable for multi-token prediction."""

    def mend(builders: Any) -> None:
        @replacing(builders, "gpt_builder")
        def _(build: Any, args: Any, *rest: Any, **options: Any) -> Any:
            if not (args.spec and args.mtp_num_layers):
                return build(args, *rest, **options)
            given = {"transformer_layer_spec": builders.import_module(args.spec)}
            model = builders.GPTModel
            with (
                mock.patch.object(args, "spec", None),
                mock.patch.object(builders, "GPTModel", lambda **named: model(**named | given)),
            ):
                return build(args, *rest, **options)

    if script_lacks_prediction_with_a_spec():
        when_imported("gpt_builders", mend)


@PATCHES.permanent()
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
