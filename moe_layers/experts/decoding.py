"""Decoding on a CPU: a whole layer on a few tokens, as one call of `csrc/decoding.cpp`.

There, every line of Python and every small torch operation counts. So this module does its own
checks, and leaves whatever is unusual to the layer's ordinary path, with that path's errors.
"""

import functools
import struct
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from moe_layers.config import ACTIVATIONS, Noise
from moe_layers.experts.module import Experts
from moe_layers.experts.shared import SharedExpert, _Gate
from moe_layers.kernels.cpp_backend.build import load_library
from moe_layers.kernels.cpp_backend.call import DTYPES
from moe_layers.kernels.cpp_backend.experts import FUNCTIONS
from moe_layers.kernels.cpp_backend.router import fields_of
from moe_layers.kernels.ops.router import Rule
from moe_layers.options import BackendError
from moe_layers.routing.route import LossInputs, Route
from moe_layers.routing.router import Router

MOST_TOKENS = 16
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_FIELDS = struct.Struct("29q4d8q")  # those of `Decoding`
_NO_RESULTS = (0,) * 8
_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": torch.device("cpu")}
_LONGS: dict[str, Any] = _FLOATS | {"dtype": torch.int64}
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


def _address(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    fits = type(tensor) in (nn.Parameter, Tensor) and tensor.dtype is dtype and tensor.is_cpu
    if not (fits and tensor.shape == shape and tensor.is_contiguous()):
        raise _UnusualError
    if not tensor.untyped_storage().nbytes():  # freed
        raise _UnusualError
    address: int = tensor.data_ptr()
    return address


def _of_experts(experts: Experts, dtype: torch.dtype) -> tuple[int, ...]:
    """The fields from `w_in` to `gated`."""
    config, own, inner = experts.config, experts._parameters, experts._modules
    count, width, hidden = config.num_experts, config.model_dim, config.hidden_dim
    function, gated = ACTIVATIONS[config.activation]
    biases: Any = (inner["in_proj"], inner["out_proj"])
    return (
        _address(own["w_in"], (count, hidden << gated, width), dtype),
        _address(own["w_out"], (count, width, hidden), dtype),
        _address(biases[0]._parameters["bias"], (count, hidden << gated), dtype) if config.bias else 0,
        _address(biases[1]._parameters["bias"], (count, width), dtype) if config.bias else 0,
        _CODES[dtype], width, hidden, FUNCTIONS.index(function), gated,
    )  # fmt: skip


@functools.cache
def _kernel() -> Any:
    try:
        return load_library("decoding").decoding_forward
    except BackendError:
        return None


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
            or losses.load_importance or router.groups.sequence or router.groups.splits_experts
        )  # fmt: skip
        self._serves = (
            not unusual
            and config.backend in ("auto", "cpp")
            and experts.backend(torch.float32, cpu) == "cpp"
            and router.fused_backend(cpu, padded=False) == "cpp"
            and _kernel() is not None
        )
        self._same_in_training = not (config.dropout or config.tallies_steps)
        self._same_in_training &= config.noise == Noise()
        self._rule = fields_of(
            router._rule()._replace(renormalize=config.renormalizes), config.num_experts
        )
        self._counted = 1 if losses.counting == "first" else config.top_k
        # Outside training, the global batch's loss is the balance loss.
        self._weights = (
            routing.scale,
            losses.balance + losses.global_batch,
            losses.z,
            losses.sequence,
        )
        named = {"balance": 1, "sequence": 3, "global_batch": 1, "z": 2}
        self._losses = {
            name: at for name, at in named.items() if name == "balance" or getattr(losses, name)
        }

    def __call__(
        self, parts: dict[str, Any], x: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Route, tuple[Tensor, ...], dict[str, Tensor]] | None:
        """The output, the route, `(aux, balance, z)` and the losses by name; None if unusual."""
        try:
            return self._decode(parts, x, padding) if self._serves else None
        except (_UnusualError, KeyError):
            return None

    def _decode(self, parts: dict[str, Any], x: Tensor, padding: Tensor | None) -> Any:
        config, router = self.config, _plain(parts["router"], Router)
        experts, shared = _plain(parts["experts"], Experts), parts.get("shared")
        # An autograd.Function, such as reentrant checkpointing, will run this call again with
        # gradients, and must then find the same choices.
        if router.training or experts.training:
            repeats = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
            if repeats or not self._same_in_training:
                raise _UnusualError
        shape, count, k, width = x.shape, config.num_experts, config.top_k, config.model_dim
        weight, dtype = router._parameters["weight"], experts._parameters["w_in"].dtype
        mixed = torch.is_autocast_enabled("cpu")
        if (
            shape[-1] != width
            or dtype not in _CODES
            or weight.dtype not in _CODES
            or not (mixed or dtype is x.dtype)
        ):
            raise _UnusualError
        x, tokens = x.contiguous(), x.numel() // width
        y = torch.empty_like(x, dtype=torch.get_autocast_dtype("cpu") if mixed else dtype)
        balancing = router.balancing
        common = (
            torch.get_num_threads(), tokens, shape[-2] if len(shape) > 1 else 1,
            _address(x, shape, x.dtype), _CODES[x.dtype], y.data_ptr(), _CODES[y.dtype],
            _address(padding, shape[:-1], torch.bool),
        )  # fmt: skip
        of_shared = None if shared is None else self._of_shared(_plain(shared, SharedExpert), dtype)
        new = torch.empty
        logits, probs = new(tokens, count, **_FLOATS), new(tokens, count, **_FLOATS)
        scores, partition, found = (
            new(tokens, k, **_FLOATS),
            new(tokens, **_FLOATS),
            new(4, **_FLOATS),
        )
        chosen, counted, demand = (
            new(tokens, k, **_LONGS),
            new(tokens, k, **_LONGS),
            new(count, **_LONGS),
        )
        _run(
            *common, *self._rule,
            0 if balancing is None else _address(balancing.bias, (count,), torch.float32),
            _address(weight, (count, width), weight.dtype),
            _address(router.bias, (count,), weight.dtype), _CODES[weight.dtype],
            *_of_experts(experts, dtype), self._counted, *self._weights,
            *map(Tensor.data_ptr, (logits, probs, scores, partition, found, chosen, counted, demand)),
        )  # fmt: skip
        if of_shared:
            _run(*common, *of_shared, 1, 1.0, 0.0, 0.0, 0.0, *_NO_RESULTS)
        losses = found.unbind()
        route = Route(
            chosen, scores, probs, partition if config.losses.z else None, demand,
            None if padding is None else padding.reshape(-1), LossInputs(counted, logits, logits),
        )  # fmt: skip
        return y, route, losses[:3], {name: losses[at] for name, at in self._losses.items()}

    def _of_shared(self, shared: SharedExpert, dtype: torch.dtype) -> tuple[int, ...]:
        """It is a layer of one expert, whose score is a sigmoid, or without a gate a softmax."""
        gate = None if shared.gate is None else _plain(shared.gate, _Gate).weight
        return (
            *fields_of(Rule(1, "softmax" if gate is None else "sigmoid", False), 1), 0,
            _address(gate, (1, self.config.model_dim), dtype), 0, _CODES[dtype],
            *_of_experts(_plain(shared.expert, Experts), dtype),
        )  # fmt: skip


def _run(*fields: float) -> None:
    if _kernel()(_FIELDS.pack(*fields)):
        raise MemoryError("decoding could not allocate its scratch buffers")
