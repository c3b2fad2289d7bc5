"""`moe_transformer_lm` and `moe_transformer`: the stock models, with some layers replaced."""

import re
from dataclasses import dataclass
from typing import Any

from fairseq import models
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer_lm import TransformerLanguageModel, TransformerLanguageModelConfig
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from omegaconf import OmegaConf
from torch import nn

from moe_fairseq.config import flags
from moe_fairseq.config.registering import unless_taken
from moe_fairseq.model import reports
from moe_fairseq.model.attention import make_sparse
from moe_fairseq.model.layers import MoEDecoderLayer, MoEEncoderLayer
from moe_layers import Groups, MoE, MoEConfig
from moe_layers.config import experts_of_layers
from moe_layers.convert.formats.fairseq import SHADOWS
from moe_layers.options import ConfigError


def moe_layers_of(model: nn.Module) -> list[MoE]:
    """The `MoE` modules in `model`, in the order of `model.modules()`."""
    return [module for module in model.modules() if isinstance(module, MoE)]


def _positions(args: Any, stack: str, depth: int) -> list[int]:
    kept = flags.read(args, f"{stack}_layers_to_keep")
    if not kept:
        return flags.moe_positions(args, stack, depth)
    originals = sorted(int(index) for index in kept.split(","))
    before = flags.moe_positions(args, stack, 2**16)
    positions = [index for index, original in enumerate(originals) if original in before]
    # fairseq forgets the pruning once it has loaded the weights, so write the result down.
    if OmegaConf.is_config(args):
        OmegaConf.set_struct(args, False)
    setattr(args, f"{stack}_moe_layers", ",".join(map(str, positions)))
    return positions


def _layer_configs(model: Any, args: Any) -> dict[tuple[str, int], MoEConfig]:
    """By stack and index, the encoder's first."""
    stacks = {name: getattr(model, name) for name in ("encoder", "decoder") if hasattr(model, name)}
    sizes = {name: getattr(stack.cfg, name) for name, stack in stacks.items()}
    places = [(name, at) for name in stacks for at in _positions(args, name, sizes[name].layers)]
    if not places:
        return {}
    per_layer = flags.given_options(args).get("experts_per_layer")
    counts = experts_of_layers(per_layer, len(places), "--moe-experts-per-layer")
    cfg = model.decoder.cfg
    dropout = cfg.activation_dropout or cfg.relu_dropout or 0.0
    return {
        (name, at): flags.layer_config(
            args, sizes[name].embed_dim, sizes[name].ffn_embed_dim, dropout, count
        )
        for (name, at), count in zip(places, counts, strict=True)
    }


def _replace_layers(
    stack: Any, name: str, configs: dict[tuple[str, int], MoEConfig], groups: Groups | None
) -> None:
    cfg = stack.cfg
    for index in [index for owner, index in configs if owner == name]:
        dense, moe = stack.layers[index], MoE(configs[name, index], groups)
        layer = (
            MoEEncoderLayer(cfg, moe, stack.return_fc)
            if name == "encoder"
            else MoEDecoderLayer(cfg, moe, dense.encoder_attn is None)
        )
        if cfg.checkpoint_activations:
            layer = checkpoint_wrapper(layer, offload_to_cpu=cfg.offload_activations)
        stack.layers[index] = layer


def _groups(args: Any, tallies_steps: bool) -> Groups | None:
    """Unless the layers need other ranks, data parallelism is fairseq's own business."""
    sizes = [flags.read(args, name) for name in flags.PARALLEL_SIZES]
    if sizes == [1, 1] and not tallies_steps:
        return None
    try:
        return Groups.create(*sizes)
    except ConfigError as error:
        raise ConfigError(
            f"{' and '.join(map(flags.flag, flags.PARALLEL_SIZES))}: {error}"
        ) from None


def _convert(model: Any, args: Any) -> Any:
    configs = _layer_configs(model, args)
    groups = _groups(args, any(config.tallies_steps for config in configs.values()))
    _replace_layers(model.decoder, "decoder", configs, groups)
    make_sparse(model.decoder, "decoder", args)
    if hasattr(model, "encoder"):
        _replace_layers(model.encoder, "encoder", configs, groups)
        make_sparse(model.encoder, "encoder", args)
        for layer in model.encoder.layers.children():
            # The fast path would silently skip the MoE.
            layer.can_use_fastpath = False
            for name in SHADOWS:
                if hasattr(layer, name):
                    getattr(layer, name).requires_grad_(False)
    elif flags.read(args, "encoder_moe_freq") or flags.read(args, "encoder_moe_layers"):
        raise ConfigError(
            "--encoder-moe-freq and --encoder-moe-layers need an encoder, and a language model has "
            "none: use --moe-freq"
        )
    elif flags.read(args, "sparse_attention_in") == "encoder":
        raise ConfigError("--sparse-attention-in encoder needs an encoder: leave it out")
    asked = [name for name in flags.FIELDS.values() if flags.read(args, name)]
    asked += [name for name in flags.PARALLEL_SIZES if flags.read(args, name) != 1]
    if asked and not moe_layers_of(model):
        raise ConfigError(
            f"{flags.flag(asked[0])} is given, but no layer is an MoE layer: "
            "add --moe-freq N, with N at most the number of layers"
        )
    return model


class MoEModel(nn.Module):
    """What both architectures add to their stock model."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """The stock model's `(output, extra)`, with each MoE layer's balance loss in `l_aux`."""
        with reports.collecting() as collected:
            output, extra = super().forward(*arguments, **options)
        # For training loops of one's own; the `moe` branch has the same key.
        return output, extra | {"l_aux": [report.balance_loss for _, report in collected]}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        def layers(keys: Any, part: str) -> set[str]:
            found = (
                re.match(rf"{re.escape(prefix)}(\w+\.layers\.\d+)\.{part}\.", key) for key in keys
            )
            return {match[1] for match in found if match}

        own = self.state_dict(prefix=prefix)
        for here, there in (("moe_layer", "fc1"), ("fc1", "moe_layer")):
            if differing := layers(own, here) & layers(state_dict, there):
                kinds = {"moe_layer": "an MoE layer", "fc1": "dense"}
                raise ConfigError(
                    f"{min(differing)} is {kinds[here]} here and {kinds[there]} in the checkpoint: "
                    "use the --moe-freq that it was trained with"
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)


@dataclass
class MoELanguageModelConfig(flags.MoEFlags, TransformerLanguageModelConfig):
    """The flags of `transformer_lm`, and ours."""


@unless_taken(models.register_model("moe_transformer_lm", dataclass=MoELanguageModelConfig))
class MoELanguageModel(MoEModel, TransformerLanguageModel):
    """`--arch moe_transformer_lm`: fairseq's `transformer_lm` with our layers."""

    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        """Build the stock model for `task`, and replace the layers that `args` select."""
        return _convert(super().build_model(args, task), args)


@unless_taken(models.register_model("moe_transformer"))
class MoETransformerModel(MoEModel, TransformerModel):
    """`--arch moe_transformer`: fairseq's encoder-decoder `transformer` with our layers."""

    @classmethod
    def add_args(cls, parser: Any) -> None:
        """Give `parser` the stock model's flags, and ours."""
        super().add_args(parser)
        gen_parser_from_dataclass(parser, flags.MoEFlags(), delete_default=True)

    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        """Build the stock model for `task`, and replace the layers that `args` select."""
        return _convert(super().build_model(args, task), args)


# Each named architecture of these two models gets an MoE version, such as moe_transformer_lm_gpt.
for _model in ("transformer_lm", "transformer"):
    for _name in models.ARCH_MODEL_INV_REGISTRY[_model]:
        if f"moe_{_name}" not in models.ARCH_MODEL_REGISTRY:
            _register = models.register_model_architecture(f"moe_{_model}", f"moe_{_name}")
            _register(models.ARCH_CONFIG_REGISTRY[_name])
