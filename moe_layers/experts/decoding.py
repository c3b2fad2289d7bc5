"""Decoding on a CPU: a whole layer on a few tokens, as one call of `csrc/decoding.cpp`.

There, every line of Python and every small torch operation counts. So this module does its own
checks, and leaves whatever is unusual to the layer's ordinary path, with that path's errors.
"""

import functools
import struct
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from moe_layers.config import ACTIVATIONS, MoEConfig, Noise, Routing
from moe_layers.experts.module import Experts
from moe_layers.experts.shared import SharedExpert, _Gate
from moe_layers.kernels.cpp_backend.build import load_library
from moe_layers.kernels.cpp_backend.call import DTYPES
from moe_layers.kernels.cpp_backend.experts import activation_fields
from moe_layers.kernels.precision import no_autocast
from moe_layers.options import BackendError
from moe_layers.parallel.groups import Groups, size_of
from moe_layers.routing.choices import group_rank_by
from moe_layers.routing.route import LossInputs, Route
from moe_layers.routing.router import Router

MOST_TOKENS = 16
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_FIELDS = struct.Struct("27q3d2q4d8q")  # those of `Decoding`
_NO_RESULTS = (0,) * 8
_SCORES = {"softmax": 0, "softmax_after_top_k": 1, "sigmoid": 2}  # `Score` in router.h
_floats = torch.empty(0, dtype=torch.float32, device="cpu").new_empty
_longs = torch.empty(0, dtype=torch.int64, device="cpu").new_empty
_C = torch._C


class _UnusualError(Exception):
    """The ordinary path is to run."""


def runs_bare(x: Any) -> bool:
    """Whether `x` is a few tokens on the CPU, with no gradient, tracer or mode to serve."""
    return (
        not torch.compiler.is_compiling()
        and not _C.is_grad_enabled()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in _CODES
        and x.dim() > 0
        and 0 < x.numel() <= MOST_TOKENS * x.shape[-1]
        and not (_C._len_torch_dispatch_stack() or _C._is_tracing())
        and not (_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    )


def _plain(module: Any, kind: type[nn.Module]) -> Any:
    """Nobody has wrapped, parametrized or hooked it, so nobody will miss its `forward`."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    if hooked or type(module) is not kind:
        raise _UnusualError
    return module


class _Address(int):
    """It keeps the memory alive. A parametrization's result has no other owner, and another thread
    may replace a weight while the kernel runs.
    """

    storage: torch.UntypedStorage


def _address(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    fits = type(tensor) in (nn.Parameter, Tensor) and tensor.dtype is dtype and tensor.is_cpu
    if not (fits and tensor.shape == shape and tensor.is_contiguous()):
        raise _UnusualError
    storage, address = tensor.untyped_storage(), _Address(tensor.data_ptr())
    if not storage.nbytes():  # freed
        raise _UnusualError
    address.storage = storage
    return address


def _of_experts(experts: Experts, count: int, width: int, dtype: torch.dtype) -> tuple[float, ...]:
    """The fields from `w_in` to `gated`. `count` and `width` are those that the router assumes."""
    config, own, hidden = experts.config, experts._parameters, experts.config.hidden_dim
    if experts.training and config.dropout:
        raise _UnusualError
    for bias in (experts.in_proj, experts.out_proj) if config.bias else ():
        _plain(bias, type(bias))
    function, gated = ACTIVATIONS[config.activation]
    return (
        _address(own["w_in"], (count, hidden << gated, width), dtype),
        _address(own["w_out"], (count, width, hidden), dtype),
        _address(experts.b_in, (count, hidden << gated), dtype) if config.bias else 0,
        _address(experts.b_out, (count, width), dtype) if config.bias else 0,
        _CODES[dtype], width, hidden, *activation_fields(function, config.glu), gated,
    )  # fmt: skip


def _of_shared(shared: SharedExpert, width: int, dtype: torch.dtype) -> tuple[float, ...]:
    """From `rule` on. It is a layer of one expert, whose score is a sigmoid, or else 1."""
    gate = None if shared.gate is None else _plain(shared.gate, _Gate).weight
    expert = _plain(shared.expert, Experts)
    return (
        1, 1, _SCORES["softmax" if gate is None else "sigmoid"], False, 1, 1, 1, 0,
        _address(gate, (1, width), dtype), 0, _CODES[dtype],
        *_of_experts(expert, 1, width, dtype), 1, 1.0, 0.0, 0.0, 0.0, *_NO_RESULTS,
    )  # fmt: skip


@functools.cache
def _kernel() -> Any:
    try:
        return load_library("decoding").decoding_forward
    except BackendError:
        return None


class Decoded(NamedTuple):
    hidden: Tensor
    route: Route
    totals: tuple[Tensor, ...]  # by `Loss` in decoding.cpp: the weighted sum, balance, z, sequence
    losses: dict[str, Tensor]


class Decoder:
    """What follows from one layer's config, worked out once.

    Attributes:
        config: The router's, when this was made.
    """

    def __init__(self, router: Router, experts: Experts) -> None:
        self.config = config = router.config
        routing, losses, cpu = config.routing, config.losses, torch.device("cpu")
        unusual = (
            routing.score == "cosine" or routing.weigh == "input" or config.capacity
            or config.shared.gate == "residual" or config.noise.output_masking
            or losses.load_importance or size_of(router.groups.sequence) > 1
            or router.groups.splits_experts or routing.random_logits or config.latent.dim
        )  # fmt: skip
        self._serves = (
            not unusual
            and config.backend in ("auto", "cpp")
            and experts.backend(torch.float32, cpu) == "cpp"
            and _kernel() is not None
            and (config.backend == "cpp" or _passes_self_check())
        )
        self._same_in_training = config.noise == Noise() and not config.tallies_steps
        self._rule = (
            config.num_experts, config.top_k, _SCORES.get(routing.score, 0), config.renormalizes,
            routing.groups, routing.top_groups, group_rank_by(routing, config.top_k),
        )  # fmt: skip
        counted = 1 if losses.counting == "first" else config.top_k
        # Outside training, the global batch's loss is the balance loss.
        balance = losses.balance + losses.global_batch
        self._settings = counted, routing.scale, balance, losses.z, losses.sequence
        optional = {"sequence": 3, "global_batch": 1, "z": 2}
        self._losses = {"balance": 1} | {n: at for n, at in optional.items() if getattr(losses, n)}

    def __call__(self, parts: dict[str, Any], x: Tensor, padding: Tensor | None) -> Decoded | None:
        """`parts` are the layer's submodules. None leaves the call to the ordinary path."""
        try:
            return self._decode(parts, x, padding) if self._serves else None
        except (_UnusualError, KeyError):  # a weight is no parameter, or has another dtype
            return None

    def _decode(self, parts: dict[str, Any], x: Tensor, padding: Tensor | None) -> Decoded:
        config, router = self.config, _plain(parts["router"], Router)
        experts, shared = _plain(parts["experts"], Experts), parts.get("shared")
        # Reentrant checkpointing will repeat this call with gradients, and needs its choices.
        repeats = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if repeats or router.on_top_k or (router.training and not self._same_in_training):
            raise _UnusualError
        shape, count, k, width = x.shape, config.num_experts, config.top_k, config.model_dim
        weight, dtype = router._parameters["weight"], experts._parameters["w_in"].dtype
        mixed = torch.is_autocast_enabled("cpu")
        if shape[-1] != width or not (mixed or dtype is x.dtype):
            raise _UnusualError
        x, tokens = x.contiguous(), x.numel() // width
        y = x.new_empty(shape, dtype=torch.get_autocast_dtype("cpu") if mixed else dtype)
        common = (
            torch.get_num_threads(), tokens, shape[-2] if len(shape) > 1 else 1,
            _address(x, shape, x.dtype), _CODES[x.dtype], y.data_ptr(), _CODES[y.dtype],
            _address(padding, shape[:-1], torch.bool),
        )  # fmt: skip
        of_shared = () if shared is None else _of_shared(_plain(shared, SharedExpert), width, dtype)
        logits, probs, scores, partition, totals, chosen, counted, demand = results = (
            _floats(tokens, count), _floats(tokens, count), _floats(tokens, k), _floats(tokens),
            _floats(4), _longs(tokens, k), _longs(tokens, k), _longs(count),
        )  # fmt: skip
        steering = router.balancing.bias if config.routing.balancing_bias else None
        _run(
            *common, *self._rule, _address(steering, (count,), torch.float32),
            _address(weight, (count, width), weight.dtype),
            _address(router.bias, (count,), weight.dtype), _CODES[weight.dtype],
            *_of_experts(experts, count, width, dtype),
            *self._settings, *map(Tensor.data_ptr, results),
        )  # fmt: skip
        if of_shared:
            _run(*common, *of_shared)
        route = Route(
            chosen, scores, probs, partition if config.losses.z else None, demand,
            None if padding is None else padding.reshape(-1).clone(),
            LossInputs(counted, logits, logits),
        )  # fmt: skip
        each = totals.unbind()
        return Decoded(y, route, each, {name: each[at] for name, at in self._losses.items()})


@functools.cache
def _passes_self_check() -> bool:
    """As for every kernel, `auto` first compares it with the ordinary path on a fixed problem."""
    source = torch.Generator().manual_seed(0)
    place: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}
    for routing in Routing(), Routing(score="sigmoid", groups=3, top_groups=2):
        config = MoEConfig(44, 20, 21, 4, bias=True, routing=routing, backend="cpp")
        router, experts = Router(config, Groups(), **place), Experts(config, Groups(), **place)
        x = experts.w_in.new_empty(5, config.model_dim)
        for tensor in (x, *router.parameters(), *experts.parameters()):
            tensor.normal_(std=0.5, generator=source)
        # The first call may come under reentrant checkpointing, where the kernel would decline.
        with no_autocast(x.device), torch.inference_mode():
            parts = {"router": router.eval(), "experts": experts.eval()}
            found, route = Decoder(router, experts)(parts, x, None), router(x)
            expected = experts(x, route.experts, route.scores, dtype=x.dtype)
        if found is None or not (found.hidden - expected).norm() <= 1e-2 * expected.norm():
            warnings.warn(
                "moe-layers: the decoding kernel fails its self-check, so the slower path runs; "
                "please report this, with your compiler and versions",
                RuntimeWarning,
                stacklevel=1,
            )
            return False
    return True


def _run(*fields: float) -> None:
    if _kernel()(_FIELDS.pack(*fields)):
        raise MemoryError("decoding could not allocate its scratch buffers")
