"""Start experts from a dense feed-forward: as copies of it, or as slices of its hidden units."""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from moe_layers.checkpoint.lazy import LazyTensor, concatenated, stacked
from moe_layers.checkpoint.weights import TensorPool, Weights, stamped
from moe_layers.config import MoEConfig
from moe_layers.convert.options import Options, config_from
from moe_layers.convert.protocol import Upcycling
from moe_layers.convert.registry import formats
from moe_layers.layer import MoE
from moe_layers.options import ConfigError
from moe_layers.parallel.dtensors import part_of
from moe_layers.parallel.groups import is_dtensor
from moe_layers.parallel.shard import shards_in

_ROUTER_STD = 0.02


def _slices(config: MoEConfig, dense_width: int) -> int:
    slices, over = divmod(dense_width, config.hidden_dim)
    if over or config.num_experts % slices:
        raise ConfigError(
            f"hidden_dim={config.hidden_dim} with num_experts={config.num_experts} is not allowed: "
            f"the dense width ({dense_width}) must be cut into equal slices, and each slice given "
            "to as many experts"
        )
    return slices


def _experts(config: MoEConfig, dense: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Expert e is slice `e % slices`. Whole sets whose scores sum to 1 give the dense output."""
    full, hidden, scale = dense["w_out"].shape[1], config.hidden_dim, config.routing.scale
    slices = _slices(config, full)

    def part(name: str, number: int) -> LazyTensor:
        start, tensor = number * hidden, dense[name]
        if name == "w_out":
            return tensor.map(lambda w: w[:, start : start + hidden] * (slices / scale))
        if name == "out_proj.bias":
            return tensor.map(lambda b: b / scale)
        halves = range(start, tensor.shape[0], full)
        return concatenated([tensor.rows(first, first + hidden) for first in halves])

    return {
        name: stacked([part(name, expert % slices) for expert in range(config.num_experts)])
        for name in dense
    }


@torch.no_grad()
def _match_dense_output(layer: MoE, slices: int) -> None:
    """The slices of one copy score alike, so they are chosen together. A shared expert adds 0."""
    for weight in (layer.router.weight, layer.router.bias):
        if weight is not None:
            whole = weight.full_tensor() if is_dtensor(weight) else weight  # type: ignore[attr-defined]
            whole, part = whole[::slices].repeat_interleave(slices, 0), part_of(weight)
            for here, there in part.pieces:
                part.local[here] = whole[there]
    if layer.shared is not None:
        layer.shared.expert.w_out.zero_()


def _take_dense(
    pool: TensorPool, keys: Mapping[str, str], config: MoEConfig
) -> dict[str, LazyTensor]:
    if config.latent.dim:
        raise ConfigError(
            f"latent.dim={config.latent.dim} cannot be upcycled: a dense feed-forward has no "
            "latent projections. Leave it at 0"
        )
    width, full = config.model_dim, pool.shape(keys["w_out"])[-1]
    rows = full * (1 + config.gated)
    shapes = {"w_in": (rows, width), "w_out": (width, full)}
    biases = {"in_proj.bias": (rows,), "out_proj.bias": (width,)} if config.bias else {}
    return {name: pool.take(keys[name], shape) for name, shape in (shapes | biases).items()}


@torch.no_grad()
def upcycle(
    layer: MoE, w_in: Tensor, w_out: Tensor, b_in: Tensor | None = None, b_out: Tensor | None = None
) -> MoE:
    """Fill a new layer's experts from a dense feed-forward of width H.

    If the layer's `hidden_dim` is H, each expert is a copy. If it divides H, each is a slice.

    Args:
        layer: on any parallel layout. It is changed in place.
        w_in: [H, model_dim]; for a gated activation [2 H, model_dim], with the gate rows first.
        w_out: [model_dim, H].
        b_in: one value for each row of `w_in`, if the layer has biases.
        b_out: [model_dim], if the layer has biases.

    Returns:
        `layer`.
    """
    names = {"w_in": "w_in", "w_out": "w_out", "in_proj.bias": "b_in", "out_proj.bias": "b_out"}
    given = {"w_in": w_in, "w_out": w_out, "b_in": b_in, "b_out": b_out}
    if layer.config.bias != (b_in is not None or b_out is not None):
        raise ConfigError(f"bias={layer.config.bias} does not suit these weights: use the other")
    tensors = {name: LazyTensor.of(tensor) for name, tensor in given.items() if tensor is not None}
    dense = _take_dense(TensorPool(tensors, "the dense feed-forward"), names, layer.config)
    shards = shards_in(layer)
    for name, whole in _experts(layer.config, dense).items():
        parameter = layer.experts.get_parameter(name)
        part = part_of(parameter, shards[parameter])
        for here, there in part.pieces:
            part.local[here] = whole.read(there)
    _match_dense_output(layer, _slices(layer.config, w_out.shape[1]))
    return layer


def _new_layer(config: MoEConfig, dense: dict[str, LazyTensor], seed: int) -> dict[str, LazyTensor]:
    """The state of a layer whose experts never exist all at once."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        narrow = MoE(
            dataclasses.replace(config, hidden_dim=1),
            device="cpu",
            dtype=dense["w_in"].dtype,
            init=lambda weight: weight.normal_(std=_ROUTER_STD),
        )
    _match_dense_output(narrow, _slices(config, dense["w_out"].shape[1]))
    state = narrow.state_dict()
    kept = {name: LazyTensor.of(state[name]) for name in state if not name.startswith("experts.")}
    experts = {f"experts.{name}": tensor for name, tensor in _experts(config, dense).items()}
    return kept | experts | stamped("", config)


def _transformer_layers(host: Upcycling, weights: Weights) -> list[re.Match[str]]:
    """The groups of each are the start of its keys, and its index."""
    # A host may follow the protocol without inheriting its defaults.
    start = getattr(host, "layer_pattern", Upcycling.layer_pattern)
    pattern = rf"({start}){re.escape(host.linears[1])}\.weight"
    layers = [
        found
        for key in weights.tensors
        if (found := re.fullmatch(pattern, key))
        and all(found[1] + name in weights.tensors for name in getattr(host, "landmarks", ()))
    ]
    if not layers:
        model = weights.settings.get("arch", "the model")
        raise ConfigError(f"{model} cannot be upcycled: it has no transformer layers of its host")
    return layers


def upcycled(
    weights: Weights,
    options: Options,
    every: int,
    seed: int,
    experts: Mapping[int, int] | None = None,
) -> Weights:
    """Replace dense feed-forwards of a host's model with MoE layers.

    Args:
        weights: the dense model.
        options: the MoE layers' options by path; `num_experts` at least.
        every: layer i gets experts when `(i + 1) % every == 0`.
        seed: draws the routers.
        experts: if given, only these layers get experts, by their index, and each so many.

    Returns:
        The new model. Its experts are computed only when they are read.
    """
    hosts_format = formats().get(weights.host)
    if hosts_format is None or (host := hosts_format.upcycling) is None:
        raise ConfigError("this is no host's checkpoint: in plain PyTorch, use moe_layers.upcycle")
    if any("router.weight" in key for key in weights.tensors):
        raise ConfigError("the model has experts already: give a dense checkpoint")
    if "num_experts" not in options:
        raise ConfigError("upcycling needs the number of experts: add num_experts=N")
    first, second = host.linears
    layers = _transformer_layers(host, weights)
    chosen = {
        found[1]: {"num_experts": experts[at]} if experts else {}
        for found in layers
        if every > 0 and ((at := int(found[2])) + 1) % every == 0 and (not experts or at in experts)
    }
    if not chosen:
        raise ConfigError(f"every={every} leaves no MoE layer: use 1 to the number of layers")
    pool, tensors = TensorPool(weights.tensors, "the checkpoint"), dict[str, LazyTensor]()
    configs: dict[str, MoEConfig | None] = dict.fromkeys(found[1] for found in layers)
    for number, layer in enumerate(chosen):
        keys = {
            "w_in": f"{layer}{first}.weight",
            "w_out": f"{layer}{second}.weight",
            "in_proj.bias": f"{layer}{first}.bias",
            "out_proj.bias": f"{layer}{second}.bias",
        }
        config = configs[layer] = _config(host, weights, pool, keys, {**options, **chosen[layer]})
        state = _new_layer(config, _take_dense(pool, keys, config), hash((seed, number)))
        tensors |= host.moe_tensors(layer, state)
        for name in host.obsolete:
            pool.left.pop(layer + name, None)
    settings = host.moe_settings(weights.settings, configs)
    return Weights(weights.host, pool.rest() | tensors, settings)


def _config(
    host: Upcycling, weights: Weights, pool: TensorPool, keys: dict[str, str], options: Options
) -> MoEConfig:
    (width, full), biased = pool.shape(keys["w_out"]), keys["in_proj.bias"] in pool
    defaults = {"hidden_dim": full} | host.dense_options(weights.required_settings(), biased)
    if not (activation := defaults.get("activation") or options.get("activation")):
        raise ConfigError("the checkpoint does not name its activation: add activation=NAME")
    facts = {"model_dim": width, "activation": activation, "bias": biased}
    facts |= {path: value for path, value in defaults.items() if path.startswith("glu.")}
    return config_from(None, facts, defaults | dict(options))
