"""What is refused in a stock script's arguments, some of which never reach the config."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from moe_layers.options import ConfigError
from moe_megatron.check.arguments import config_of
from moe_megatron.compat import workarounds
from moe_megatron.config import fields, notices, refusals
from moe_megatron.config.options import PluginOptions
from moe_megatron.config.problems import Problem, refuse
from moe_megatron.model.attention import refuse_for_attention
from moe_megatron.model.attention.spec import refuse_for_local_attention
from moe_megatron.training import optimizers


def _of_arguments(args: argparse.Namespace, config: Any) -> Iterator[Problem]:
    for flag in fields.FSDP_FLAGS:
        if getattr(args, flag[2:].replace("-", "_"), False):
            yield Problem((flag,), fields.fsdp_refusal(flag))
    try:
        optimizers.refuse(args)
    except ConfigError as error:
        yield Problem((str(error).split()[0],), str(error))
    varies = "experts_per_layer" in PluginOptions.of(config).moe
    for flag, reason, applies in (
        ("--use-legacy-models", "such a model ignores --spec", True),
        ("--moe-use-upcycling", "a dense layer does not fit a latent expert", args.moe_latent_size),
        ("--moe-use-upcycling", "it needs the same number of experts in every layer", varies),
    ):
        if applies and getattr(args, flag[2:].replace("-", "_"), False):
            yield Problem((flag,), f"moe_megatron cannot honour {flag}: {reason}. Drop it")


def problems_of(config: Any, args: argparse.Namespace | None = None) -> list[Problem]:
    """All that a run would refuse.

    Args:
        config: Its `TransformerConfig`.
        args: The stock script's arguments, if it has any.
    """
    problems = refusals.problems_raised_by(refusals.refuse_options_without_a_place, config)
    if config.num_moe_experts:
        problems += [*refusals.problems_of(config), *(_of_arguments(args, config) if args else ())]
    if PluginOptions.of(config).attention:
        problems += refusals.problems_raised_by(refuse_for_attention, config)
    elif config.transformer_impl == "local":
        problems += refusals.problems_raised_by(refuse_for_local_attention, config)
    return list(dict.fromkeys(problems))


def needs_launcher(args: argparse.Namespace) -> bool:
    """Whether the stock script needs the patch `prediction_with_a_spec` for these `args`."""
    return bool(args.mtp_num_layers) and workarounds.script_lacks_prediction_with_a_spec()


def refuse_or_announce(args: argparse.Namespace) -> None:
    """Stop a stock script that cannot be honoured, or else print its notices.

    A script may still change its config, so only a flag that is refused by name stops it here.
    """
    config = config_of(args)
    builder = getattr(sys.modules.get("gpt_builders"), "gpt_builder", None)
    if needs_launcher(args) and builder and not hasattr(builder, "__wrapped__"):
        raise ConfigError(
            "this Megatron's pretrain_gpt.py fails on --mtp-num-layers with any --spec: put "
            "-m moe_megatron before the script, which mends that"
        )
    if config.num_moe_experts and (fields.problems_of(config) or any(_of_arguments(args, config))):
        refuse(problems_of(config, args))
    notices.announce(config)
