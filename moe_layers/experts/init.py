"""Initial weights. Each matrix of each expert is drawn from a seed of its own."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from moe_layers.experts.latent import LatentProjections
from moe_layers.experts.module import Experts
from moe_layers.experts.shared import SharedExpert
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import part_of
from moe_layers.parallel.groups import Group, size_of
from moe_layers.parallel.shard import shards_in
from moe_layers.routing.router import Router

Filler = Callable[[Tensor], Any]


def _like_linear(weight: Tensor) -> None:
    bound = weight.shape[-1] ** -0.5
    weight.uniform_(-bound, bound)


@dataclass(frozen=True, kw_only=True)
class Init:
    """Functions that fill a tensor in place, as those of `torch.nn.init` do.

    Each is given one expert's whole matrix (or bias) at a time, so fan-in and fan-out are right.
    """

    router: Filler = _like_linear
    w_in: Filler = _like_linear
    w_out: Filler = _like_linear
    router_bias: Filler = nn.init.zeros_
    b_in: Filler = nn.init.zeros_
    b_out: Filler = nn.init.zeros_

    def __post_init__(self) -> None:
        for field in fields(self):
            if not callable(value := getattr(self, field.name)):
                raise ConfigError(
                    f"Init.{field.name}={value!r} is not allowed: "
                    "use a function that fills a tensor in place"
                )

    @staticmethod
    def of(init: "Init | Filler | None") -> "Init":
        """The `Init` that a layer's argument `init` stands for. One function fills all matrices."""
        if init is None:
            return Init()
        if isinstance(init, Init):
            return init
        if callable(init):
            return Init(router=init, w_in=init, w_out=init)
        raise ConfigError(
            f"init={init!r} is not allowed: use an Init, or a function that fills a matrix in place"
        )


@dataclass(frozen=True)
class DeferredInit:
    """What a layer on the meta device was given. A pickle leaves it out, as it may be a lambda."""

    init: Init | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeferredInit":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredInit, ()


def _draw_seed(group: Group) -> int:
    """The layer's one draw from the global random state. The first rank's counts."""
    seed = [int(torch.randint(2**62, (), device="cpu"))]
    if size_of(group) > 1:
        dist.broadcast_object_list(seed, group=group, group_src=0)
    return seed[0]


def _draw(fill: Filler, shape: Sequence[int], like: Tensor, *seed: object) -> Tensor:
    """An fp32 tensor on `like`'s device that depends on `seed` alone."""
    number = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:7], "big")
    device = like.device
    tensor = torch.full(shape, torch.nan, device=device, dtype=torch.float32)
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(number)
        if devices:
            state = torch.Generator(device).manual_seed(number).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        fill(tensor)
    if tensor.isnan().any():
        raise ConfigError(f"init={fill!r} left {seed[1]} unset: it must fill its tensor in place")
    return tensor


@torch.no_grad()
def initialize(
    router: Router,
    experts: Experts,
    shared: SharedExpert | None,
    latent: LatentProjections | None,
    init: Init,
) -> None:
    if router.weight.is_meta:
        return
    seed = _draw_seed(experts.groups.world)

    def fill(weight: Tensor | None, filler: Filler, *name: str) -> None:
        if weight is not None:
            part = part_of(weight)
            whole = _draw(filler, part.whole_shape, part.local, seed, *name)
            for here, there in part.pieces:
                part.local[here] = whole[there]

    fill(router.weight, init.router, "router")
    fill(router.bias, init.router_bias, "router_bias")
    _fill_experts(experts, init, seed)
    if router.cosine is not None:
        fill(router.cosine.weight, init.router, "router", "cosine")
        router.cosine.reset_scale_and_bias()
    if router.balancing is not None:
        router.balancing.reset()
    if shared is not None:
        _fill_experts(shared.expert, init, seed, "shared")
        if shared.gate is not None:
            fill(shared.gate.weight, init.router, "router", "shared")
            fill(shared.gate.bias, nn.init.zeros_, "router_bias", "shared")
    if latent is not None:
        fill(latent.down.weight, init.w_in, "w_in", "latent")
        fill(latent.down.bias, init.b_in, "b_in", "latent")
        fill(latent.up.weight, init.w_out, "w_out", "latent")
        fill(latent.up.bias, init.b_out, "b_out", "latent")
        if latent.norm is not None:
            latent.norm.reset()


def _fill_experts(experts: Experts, init: Init, seed: int, *kind: str) -> None:
    shards = shards_in(experts)
    owners = {"w_in": experts, "w_out": experts, "b_in": experts.in_proj, "b_out": experts.out_proj}
    for filler, owner in owners.items():
        name = filler if owner is experts else "bias"
        if is_parametrized(owner, name):
            owner, name = owner.get_submodule(f"parametrizations.{name}"), "original"
        if (stacked := getattr(owner, name)) is None:
            continue
        part = part_of(stacked, shards[stacked])
        if not part.pieces:
            continue
        rows = part.pieces[0][1][0] if part.pieces[0][1] else slice(None)
        for weight, expert in zip(part.local, range(part.whole_shape[0])[rows], strict=True):
            shape = part.whole_shape[1:]
            whole = _draw(getattr(init, filler), shape, weight, seed, filler, expert, *kind)
            for here, there in part.pieces:
                weight[here[1:]] = whole[there[1:]]
