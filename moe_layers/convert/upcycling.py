"""Start experts from a dense feed-forward: as copies of it, or as slices of its hidden units."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moe_layers.checkpoint.lazy import Lazy, concatenated, stacked
from moe_layers.checkpoint.weights import Pile, Weights, refuse_features, stamped
from moe_layers.config import MoEConfig
from moe_layers.convert.formats import fairseq, megatron
from moe_layers.convert.options import Options, config_from
from moe_layers.layer import MoE
from moe_layers.options import ConfigError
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


def _experts(config: MoEConfig, dense: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Expert e is slice `e % slices`. Whole sets whose scores sum to 1 give the dense output."""
    full, hidden, scale = dense["w_out"].shape[1], config.hidden_dim, config.routing.scale
    slices = _slices(config, full)

    def part(name: str, number: int) -> Lazy:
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
def _silence_the_rest(layer: MoE, slices: int) -> None:
    """The slices of one copy score alike, so they are chosen together. A shared expert adds 0."""
    for weight in (layer.router.weight, layer.router.bias):
        if weight is not None:
            weight.copy_(weight[::slices].repeat_interleave(slices, 0))
    if layer.shared is not None:
        layer.shared.expert.w_out.zero_()


def _take_dense(pile: Pile, keys: Mapping[str, str], config: MoEConfig) -> dict[str, Lazy]:
    width, full = config.model_dim, pile.shape(keys["w_out"])[-1]
    rows = full * (1 + config.gated)
    shapes = {"w_in": (rows, width), "w_out": (width, full)}
    biases = {"in_proj.bias": (rows,), "out_proj.bias": (width,)} if config.bias else {}
    return {name: pile.take(keys[name], shape) for name, shape in (shapes | biases).items()}


@torch.no_grad()
def upcycle(
    layer: MoE, w_in: Tensor, w_out: Tensor, b_in: Tensor | None = None, b_out: Tensor | None = None
) -> MoE:
    """Fill a new layer's experts from a dense feed-forward, and return the layer.

    The weights are shaped as in `nn.Linear`; with a gate, `w_in` has its rows first. If
    `hidden_dim` is the dense width, each expert is a copy. If it divides that, each is a slice.
    """
    names = {"w_in": "w_in", "w_out": "w_out", "in_proj.bias": "b_in", "out_proj.bias": "b_out"}
    given = {"w_in": w_in, "w_out": w_out, "b_in": b_in, "b_out": b_out}
    if layer.config.bias != (b_in is not None or b_out is not None):
        raise ConfigError(f"bias={layer.config.bias} does not suit these weights: use the other")
    tensors = {name: Lazy.of(tensor) for name, tensor in given.items() if tensor is not None}
    dense = _take_dense(Pile(tensors, "the dense feed-forward"), names, layer.config)
    shards = shards_in(layer)
    for name, whole in _experts(layer.config, dense).items():
        parameter = layer.experts.get_parameter(name)
        for here, there in shards[parameter].pieces():
            parameter[here] = whole.read(there)
    _silence_the_rest(layer, _slices(layer.config, w_out.shape[1]))
    return layer


def _new_layer(config: MoEConfig, dense: dict[str, Lazy], seed: int) -> dict[str, Lazy]:
    """The state of a layer whose experts never exist all at once."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        narrow = MoE(
            dataclasses.replace(config, hidden_dim=1),
            device="cpu",
            dtype=dense["w_in"].dtype,
            init=lambda weight: weight.normal_(std=_ROUTER_STD),
        )
    _silence_the_rest(narrow, _slices(config, dense["w_out"].shape[1]))
    state = narrow.state_dict()
    kept = {name: Lazy.of(state[name]) for name in state if not name.startswith("experts.")}
    experts = {f"experts.{name}": tensor for name, tensor in _experts(config, dense).items()}
    return kept | experts | stamped("", config)


def upcycled(weights: Weights, options: Options, every: int, seed: int) -> Weights:
    """Layer i becomes an MoE layer when `(i + 1) % every == 0`."""
    if weights.host == "pytorch":
        raise ConfigError("this is no host's checkpoint: in plain PyTorch, use moe_layers.upcycle")
    if any("router.weight" in key for key in weights.tensors):
        raise ConfigError("the model has experts already: give a dense checkpoint")
    if "num_experts" not in options:
        raise ConfigError("upcycling needs the number of experts: add num_experts=N")
    in_fairseq = weights.host == "fairseq"
    first, second = ("fc1", "fc2") if in_fairseq else ("mlp.linear_fc1", "mlp.linear_fc2")
    pattern = rf"(\w+\.layers\.(\d+)\.){second}\.weight"
    layers = [found for key in weights.tensors if (found := re.fullmatch(pattern, key))]
    chosen = [found[1] for found in layers if every > 0 and (int(found[2]) + 1) % every == 0]
    if not chosen:
        raise ConfigError(f"every={every} leaves no MoE layer: use 1 to the number of layers")
    pile, tensors, configs = Pile(weights.tensors, "the checkpoint"), dict[str, Lazy](), {}
    for number, layer in enumerate(chosen):
        keys = {
            "w_in": f"{layer}{first}.weight",
            "w_out": f"{layer}{second}.weight",
            "in_proj.bias": f"{layer}{first}.bias",
            "out_proj.bias": f"{layer}{second}.bias",
        }
        config = configs[layer] = _config(weights, pile, keys, options)
        state = _new_layer(config, _take_dense(pile, keys, config), hash((seed, number)))
        if not in_fairseq:
            tensors |= megatron.moe_tensors(f"{layer}mlp.", state)
            continue
        tensors |= {f"{layer}moe_layer.{name}": tensor for name, tensor in state.items()}
        for shadow in (layer + name for name in fairseq.SHADOWS):
            pile.left.pop(shadow, None)
    if in_fairseq:
        settings = fairseq.with_moe(weights.settings, configs)
    else:
        marks = [int((index + 1) % every == 0) for index in range(len(layers))]
        dense = {name: value for name, value in weights.settings.items() if "moe_" not in name}
        settings = dense | megatron.moe_settings(config, marks)
    return Weights(weights.host, pile.rest() | tensors, settings)


def _config(weights: Weights, pile: Pile, keys: dict[str, str], options: Options) -> MoEConfig:
    width, full = pile.shape(keys["w_out"])
    settings, biased = weights.described(), keys["in_proj.bias"] in pile
    defaults: dict[str, Any] = {"hidden_dim": full}
    if weights.host == "fairseq":
        refuse_features(settings, dict.fromkeys(["scale_fc", "base_layers"]), "an expert")
        activation = fairseq.activation_of(settings)
        defaults["dropout"] = settings.get("activation_dropout") or settings.get("relu_dropout")
    else:
        lacking = dict.fromkeys(["glu_linear_offset", "activation_func_clamp_value"])
        refuse_features(settings, lacking, "an expert")
        activation, defaults["routing.bias"] = megatron.activation_of(settings), biased
    facts = {"model_dim": width, "activation": activation, "bias": biased}
    return config_from(None, facts, defaults | dict(options))
