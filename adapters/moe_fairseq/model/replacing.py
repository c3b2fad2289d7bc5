"""Puts the MoE layers and the sparse attention that the flags ask for into a built model."""

import logging
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from fairseq import utils
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import MultiheadAttention
from omegaconf import OmegaConf
from torch import nn

from moe_fairseq.config import flags
from moe_fairseq.model import layers
from moe_fairseq.model.attention import SparseSelfAttention, make_sparse
from moe_fairseq.model.attention.documents import mask_documents
from moe_fairseq.model.stacks import Stack, moe_layers_of, stacks_of
from moe_layers import Groups, MoE, MoEConfig, upcycle
from moe_layers.config import experts_of_layers
from moe_layers.convert.formats.fairseq import ACTIVATIONS, SHADOWS
from moe_layers.options import ConfigError

logger = logging.getLogger(__name__)

# Gives a stack's layer, by its index, an MoE with this config and these groups.
AddMoE = Callable[[Stack, int, MoEConfig, Groups | None], None]


def replace_layers(
    model: nn.Module, args: Any, parallel: Any, loaded: Collection[nn.Module], add_moe: AddMoE
) -> None:
    """Change `model` in place.

    Args:
        model: As its stock class has built it.
        args: Its flags, as a Namespace or a hydra config.
        parallel: The flags that give the parallel sizes.
        loaded: The linear layers whose weights were loaded while it was built. Experts start
            from these.
        add_moe: Changes one layer.

    Raises:
        ConfigError: A flag cannot be honoured, or would have no effect.
    """
    stacks = stacks_of(model)
    _refuse_missing_stacks(model, {stack.role for stack in stacks}, args)
    configs = _layer_configs(stacks, args)
    asked = [name for name in flags.FIELDS.values() if flags.read(args, name)]
    if not moe_layers_of(model):  # a pretrained model within it has taken the sizes
        asked += [name for name in flags.PARALLEL_SIZES if flags.read(args, name) != 1]
    if asked and not configs:
        remedy = (
            "its MoE layers are those of the pretrained model: leave it out"
            if moe_layers_of(model)
            else "no layer is an MoE layer: add --moe-freq N, with N at most the number of layers"
        )
        raise ConfigError(f"{flags.flag(asked[0])} is given, but {remedy}")
    groups = _groups(parallel, configs.values()) if configs else None
    for stack in reversed(stacks):  # a seed's weights depend on this order
        for index, layer in stack.layers.items():
            if layer in configs and layer.fc1 in loaded:
                logger.info("moe-layers: upcycling the pretrained %s.%d", stack.name, index)
                weights = layer.fc1.weight, layer.fc2.weight, layer.fc1.bias, layer.fc2.bias
                layers.add_moe(layer, upcycle(MoE(configs.pop(layer), groups), *weights))
            elif layer in configs:
                add_moe(stack, index, configs.pop(layer), groups)
        _make_sparse(stack, args)
    mask_documents(stacks_of(model), args)
    for stack in stacks_of(model):
        for layer in stack.layers.values():
            _leave_fast_path(layer)


def _refuse_missing_stacks(model: nn.Module, roles: set[str], args: Any) -> None:
    if not roles:
        raise ConfigError(
            f"{type(model).__name__} holds no list of fairseq's transformer layers, so there is "
            "nothing to replace: put moe_layers.MoE into the model by hand"
        )
    for role in {"encoder", "decoder"} - roles:
        if flags.read(args, f"{role}_moe_freq") or flags.read(args, f"{role}_moe_layers"):
            raise ConfigError(
                f"--{role}-moe-freq and --{role}-moe-layers need {role} layers, and this model "
                "has none: use --moe-freq"
            )
        if flags.read(args, "sparse_attention_in") == role:
            raise ConfigError(f"--sparse-attention-in {role} needs {role} layers: leave it out")


def _positions(args: Any, role: str, depth: int) -> list[int]:
    kept = flags.read(args, f"{role}_layers_to_keep")
    if not kept:
        return flags.moe_positions(args, role, depth)
    originals = sorted(int(index) for index in kept.split(","))
    before = flags.moe_positions(args, role, 2**16)
    positions = [index for index, original in enumerate(originals) if original in before]
    # fairseq forgets the pruning once it has loaded the weights, so write the result down.
    if OmegaConf.is_config(args):
        OmegaConf.set_struct(args, False)
    setattr(args, f"{role}_moe_layers", ",".join(map(str, positions)))
    return positions


def _layer_configs(stacks: list[Stack], args: Any) -> dict[nn.Module, MoEConfig]:
    """By the dense layer whose feed-forward goes."""
    positions = {size: _positions(args, *size) for size in {(s.role, s.depth) for s in stacks}}
    chosen, dense = {}, set()
    for stack in stacks:
        for index, layer in stack.layers.items():
            if index in positions[stack.role, stack.depth]:
                chosen[layer] = f"{stack.name}.{index}"
            else:
                dense.add(layer)
    if not chosen:
        return {}
    for layer, name in chosen.items():
        if reason := _why_not(layer, dense):
            raise ConfigError(f"{name} cannot become an MoE layer: {reason}")
    per_layer = flags.given_options(args).get("experts_per_layer")
    counts = experts_of_layers(per_layer, len(chosen), "--moe-experts-per-layer")
    return {
        layer: flags.layer_config(
            args,
            layer.fc1.in_features,
            layer.fc1.out_features,
            layers.activation_dropout_of(layer).p,
            count,
            _activation_of(layer),
        )
        for layer, count in zip(chosen, counts, strict=True)
    }


def _why_not(layer: Any, dense: set[nn.Module]) -> str | None:
    if hasattr(layer, "moe_layer"):
        return "it is one already, in the pretrained model: leave out --moe-freq"
    first, second = getattr(layer, "fc1", None), getattr(layer, "fc2", None)
    if not (
        isinstance(first, nn.Linear)
        and isinstance(second, nn.Linear)
        and first.weight.shape == second.weight.shape[::-1]
    ):
        return "fc1 and fc2 are not a plain feed-forward: put moe_layers.MoE into it by hand"
    if layer in dense:
        return "the same module also serves as a dense layer: use --moe-freq 1"
    return None


def _activation_of(layer: Any) -> str:
    """By fairseq's name for it. A model need not have the flag `--activation-fn`."""
    function = layer.activation_fn
    names = [name for name in ACTIVATIONS if name != "gelu_fast"]  # a deprecated alias
    known = {utils.get_activation_fn(name): name for name in names}
    name = str(getattr(function, "__name__", function))
    return known.get(function) or {"<lambda>": "linear", "SiLU": "swish"}.get(name, name)


def _groups(args: Any, configs: Collection[MoEConfig]) -> Groups | None:
    """Unless the layers need other ranks, data parallelism is fairseq's own business."""
    sizes = [flags.read(args, name) for name in flags.PARALLEL_SIZES]
    if sizes == [1, 1] and not any(config.tallies_steps for config in configs):
        return None
    try:
        return Groups.create(*sizes)
    except ConfigError as error:
        raise ConfigError(
            f"{' and '.join(map(flags.flag, flags.PARALLEL_SIZES))}: {error}"
        ) from None


def _make_sparse(stack: Stack, args: Any) -> None:
    if flags.attention_settings(args, stack.role) is None:
        return
    for index, layer in stack.layers.items():
        attention = layer.self_attn
        is_stock = type(attention) in (MultiheadAttention, SparseSelfAttention)
        if not is_stock or attention.bias_k is not None or attention.add_zero_attn:
            raise ConfigError(
                f"--sparse-attention cannot be used: {stack.name}.{index} has an attention other "
                "than the plain MultiheadAttention. Put moe_layers.SparseAttention into it by hand"
            )
    owner = stack.owner
    is_stock = isinstance(owner, TransformerEncoderBase | TransformerDecoderBase)
    if not (is_stock and stack.name.endswith(".layers")):
        field = flags.ATTENTION_FIELDS["max_seq_length"]
        if not (longest := flags.read(args, field)):
            raise ConfigError(
                f"--sparse-attention needs the length of the longest input of {stack.name}, which "
                f"the model does not give: add {flags.flag(field)} N"
            )
        limits = SimpleNamespace(max_source_positions=longest, max_target_positions=longest)
        owner = SimpleNamespace(cfg=limits, layers=[*stack.layers.values()])
    make_sparse(owner, stack.role, args)


def _leave_fast_path(layer: Any) -> None:
    """It would silently skip our modules. Its copies of the weights never get a gradient."""
    if hasattr(layer, "can_use_fastpath"):
        layer.can_use_fastpath = False
    for name in layer._parameters.keys() & SHADOWS:
        getattr(layer, name).requires_grad_(False)
