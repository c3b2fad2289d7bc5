"""The arguments of `megatron.training`, from its own parser, and without its validation."""

import argparse
import copy
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, NoReturn

from moe_layers.options import ConfigError
from moe_megatron.config import fields, options

# Fields that Megatron derives from arguments of other names.
_DERIVED = {
    "cpu_offloading": ("cpu_offloading_num_layers",),
    "cuda_graph_scope": ("cuda_graph_scope_deprecated",),
    "is_hybrid_model": ("hybrid_layer_pattern", "hybrid_override_pattern"),
    "num_moe_experts": ("num_experts",),
    "quant_recipe": ("te_precision_config_file", "kitchen_config_file", "kitchen_recipe_number"),
    "wide_residual": ("wide_residual_num_streams",),
}


def has_training() -> bool:
    """Whether `megatron.training` can be imported. This does not import it."""
    return bool(
        importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.training")
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


@functools.cache
def parser() -> argparse.ArgumentParser:
    """The stock scripts' parser, with our launcher's flags. It raises `ConfigError`, not exits."""
    from megatron.training.arguments import add_megatron_arguments

    result = _Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    add_megatron_arguments(result)
    options.add_flags(result)
    return result


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The arguments in `words`, and the words that are left over."""
    try:
        args, rest = parser().parse_known_args(words)
    except (AssertionError, KeyError, SyntaxError) as error:  # argparse lets these through
        raise ConfigError(f"{' '.join(words)} is not allowed ({error!r})") from None
    return copy.deepcopy(args), rest  # validation appends to lists that are the parser's defaults


def config_of(args: argparse.Namespace) -> Any:
    """A `TransformerConfig` with what our layers read of `args`.

    Megatron's own conversion stops at its first objection, and needs the job's world size, its
    GPUs and its libraries. This one checks nothing.
    """
    import torch.nn.functional as F
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer.transformer_config import TransformerConfig

    given = vars(args)
    values = {
        field.name: given.get(field.name, fields.default_of(field))
        for field in dataclasses.fields(TransformerConfig)
    }
    for field, names in _DERIVED.items():
        if field in values:
            values[field] = next(filter(None, map(given.get, names)), values[field])
    for field in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
        if isinstance(values[field], list) and len(values[field]) == 1:
            values[field] = values[field][0]
    values["expert_tensor_parallel_size"] = (
        args.expert_tensor_parallel_size or args.tensor_model_parallel_size
    )
    for field, shards, size in (
        ("gtp_weight_remat_size", "tensor_parallel", "tensor_model_parallel_size"),
        ("expert_gtp_weight_remat_size", "expert_tensor_parallel", "expert_tensor_parallel_size"),
    ):
        if given.get(f"{shards}_num_weight_shards"):
            values[field] = given[f"{shards}_num_weight_shards"] // values[size]
    if (args.moe_expert_capacity_factor or 0) < 0:
        values["moe_expert_capacity_factor"] = None
    # A size that is missing is Megatron's to object to.
    values["num_layers"] = args.num_layers or 1
    values["hidden_size"] = args.hidden_size or 1024
    values["ffn_hidden_size"] = args.ffn_hidden_size or 4 * values["hidden_size"]
    values["moe_ffn_hidden_size"] = args.moe_ffn_hidden_size or values["ffn_hidden_size"]
    values["bias_activation_fusion"] = (
        args.bias_swiglu_fusion if args.swiglu else args.bias_gelu_fusion
    )
    for name, function in {"swiglu": F.silu, "quick_geglu": quick_gelu}.items():
        if given[name]:
            values |= {"activation_func": function, "gated_linear_unit": True}
    if args.squared_relu:
        values["activation_func"] = squared_relu
    values["q_lora_rank"] = args.q_lora_rank
    config = object.__new__(TransformerConfig)
    vars(config).update(values)
    return config
