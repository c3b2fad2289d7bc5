"""The script's flags. They have Megatron's names; most are fields of its `TransformerConfig`."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from moe_layers.convert.formats.megatron import ATTENTION_FLAGS, LATENT, YARN
from moe_layers.options import ConfigError, suggest
from moe_megatron.config import options
from moe_megatron.config.options import PluginOptions

# Where Megatron's flag is not simply the field's name.
_FLAG_NAMES = {"num_moe_experts": "--num-experts", "add_bias_linear": "--disable-bias-linear"}
_STOCK_FLAGS = {
    "layernorm_epsilon": ["--norm-epsilon"],
    "layernorm_zero_centered_gamma": ["--apply-layernorm-1p"],
}
_LISTS = ("recompute_modules", "offload_modules")
_ONE_OR_MORE = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
# What shapes a model beside its `TransformerConfig`.
OF_THE_MODEL = (
    "vocab_size", "seq_length", "max_position_embeddings", "position_embedding_type", "rotary_base",
    "rotary_percent", "untie_embeddings_and_output_weights", "swiglu", "squared_relu",
    "padded_vocab_size", "quick_geglu", "use_rope_scaling", "rope_scaling_factor",
    "rotary_seq_len_interpolation_factor", "qk_layernorm_across_heads", *YARN,
    "mask_documents_at",
)  # fmt: skip
_PLAIN_YARN = {
    "yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0, "yarn_correction_range_round_to_int": True,
}  # fmt: skip
_SCHEDULES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
_DEFAULTS = {"transformer_impl": "local", "use_cpu_initialization": True}
_FIELDS = {
    field.name: field
    for kind in (MLATransformerConfig, TransformerConfig)
    for field in dataclasses.fields(kind)
}
_OF_ANY_ATTENTION = {field.name for field in dataclasses.fields(TransformerConfig)}
# Where the stock script's flags have other defaults than the config of latent attention.
_LATENT_DEFAULTS = {
    "normalization": "LayerNorm", "q_lora_rank": None, "kv_lora_rank": 32,
    "rotary_scaling_factor": 1.0, "mscale_all_dim": 0.0,
}  # fmt: skip


class Corpus(NamedTuple):
    """One `--corpus`."""

    name: str
    weight: float
    prefix: str
    held_out: str | None = None


class _AddCorpus(argparse.Action):
    def __call__(self, _: Any, args: Any, words: Any, *__: Any) -> None:
        weight = _literal(words[1]) if len(words) in (3, 4) else None
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            raise argparse.ArgumentError(self, "write NAME WEIGHT PREFIX, with a weight above 0")
        if words[0] in [one.name for one in args.corpus or ()]:
            raise argparse.ArgumentError(self, f"two corpora are named {words[0]}: rename one")
        args.corpus = [*(args.corpus or ()), Corpus(words[0], weight, *words[2:])]


def _literal(text: str) -> Any:
    """A number or a list if it reads as one. The config checks its own values."""
    for read in (json.loads, float):  # JSON has no `.1`
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def _window(text: str) -> Any:
    """As the stock script takes it, `127,0`, or as a list."""
    return _literal(f"[{text.strip('()[]')}]")


def _add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Megatron's TransformerConfig", argument_default=argparse.SUPPRESS
    )
    for name, field in _FIELDS.items():
        default, has_flag = _DEFAULTS.get(name, field.default), name in OF_THE_MODEL
        if has_flag or name.startswith("_") or not field.init or "Callable" in str(field.type):
            continue
        flag = _FLAG_NAMES.get(
            name, ("--no-" if default is True else "--") + name.replace("_", "-")
        )
        also = _STOCK_FLAGS.get(name, ())
        if isinstance(default, bool):
            action = "store_false" if default else "store_true"
            group.add_argument(flag, *also, dest=name, action=action)
        else:
            nargs = "+" if name in _LISTS + _ONE_OR_MORE else None
            read = _window if name == "window_size" else _literal
            group.add_argument(flag, *also, dest=name, type=read, nargs=nargs, metavar="X")
    add = group.add_argument
    add("--add-bias-linear", action="store_true", help="undoes an earlier --disable-bias-linear")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m moe_megatron.pretrain", allow_abbrev=False)
    add = parser.add_argument
    add("--spec", nargs=2, metavar=("MODULE", "NAME"), help="use: moe_megatron layer_spec")
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data-path", help="prefix of a .bin and an .idx file")
    data.add_argument(
        "--corpus", nargs="+", action=_AddCorpus, metavar="X",
        help="NAME WEIGHT PREFIX [HELD_OUT_PREFIX]: one corpus of a blend. Without the second "
        "prefix, its last documents are held out",
    )  # fmt: skip
    add("--mask-documents-at", type=int, metavar="TOKEN", help="the token that ends a document")
    add("--hold-out", action="store_true", help="leave the last documents for `moe-layers eval`")
    add("--valid-data-path", help="prefix of the held-out data (default: what --hold-out leaves)")
    add("--eval-interval", type=int, help="log valid_loss at step 0, every so many, and the last")
    add("--data-cache-path", help="where the samples' indices go (default: beside the data)")
    add("--vocab-size", type=int, required=True)
    add("--padded-vocab-size", type=int, help="logits in the softmax, if more than --vocab-size")
    add("--seq-length", type=int, required=True)
    add("--micro-batch-size", type=int, required=True)
    add("--global-batch-size", type=int, required=True)
    add("--train-iters", type=int, required=True)
    add("--stop-after", type=int, help="save and stop at this step")
    add(
        "--position-embedding-type",
        choices=["learned_absolute", "rope", "yarn"],
        default="learned_absolute",
    )
    add("--max-position-embeddings", type=int, help="default: --seq-length")
    add("--rotary-base", type=_literal, default=10000)
    add("--rotary-percent", type=float, default=1.0)
    add("--rotary-seq-len-interpolation-factor", type=_literal, help="linear scaling of RoPE")
    add("--use-rope-scaling", action="store_true", help="Llama 3's")
    add("--rope-scaling-factor", type=float, default=8.0)
    for name, default in YARN.items():
        add("--" + name.replace("_", "-"), type=_literal, default=default)
    add("--qk-layernorm-across-heads", action="store_true", help="one norm for all heads, as OLMoE")
    add("--untie-embeddings-and-output-weights", action="store_true")
    add("--swiglu", action="store_true")
    add("--squared-relu", action="store_true")
    add("--quick-geglu", action="store_true")
    add("--lr", type=float, required=True)
    add("--min-lr", type=float, default=0.0)
    add("--lr-warmup-iters", type=int, default=0)
    add("--lr-decay-style", choices=_SCHEDULES, default="linear")
    add("--lr-wsd-decay-iters", type=int, help="the last steps of WSD, whose decay is linear")
    add("--optimizer", choices=["adam", "muon"], default="adam")
    add("--muon-momentum", type=float, default=0.95)
    add("--muon-extra-scale-factor", type=float, default=1.0)
    add("--weight-decay", type=float, default=0.01)
    add("--adam-beta1", type=float, default=0.9)
    add("--adam-beta2", type=float, default=0.999)
    add("--clip-grad", type=float, default=1.0)
    add("--seed", type=int, default=1234)
    add("--save", type=Path, help="folder of checkpoints; the run resumes from its latest")
    add("--load", type=Path, help="a checkpoint whose weights start a run that has saved nothing")
    add("--group-query-attention", action="store_true", help="implied by --num-query-groups")
    add("--save-interval", type=int, default=1000)
    add("--keep-checkpoints", type=int, metavar="N", help="the last N, and the best by valid_loss")
    add("--metrics-file", type=Path, help="a line of JSON per step; repeated steps are replaced")
    add(
        "--gradients-dir", type=Path, help="store each step's raw gradients here, and no checkpoint"
    )
    add("--tensorboard-dir", type=Path)
    add("--wandb-project", help="PROJECT or ENTITY/PROJECT")
    add("--wandb-save-dir", type=Path, help="gets wandb/, and names the run (default: --save)")
    add("--flops-per-token", type=float, help="the model's, to log TFLOP/s")
    add("--stop-file", type=Path, help="save and stop once this file exists")
    add("--use-distributed-optimizer", action="store_true")
    add("--overlap-grad-reduce", action="store_true")
    add("--overlap-param-gather", action="store_true")
    options.add_flags(parser)
    _add_config_flags(parser)
    return parser


def holds_out(args: argparse.Namespace) -> bool:
    """Whether the result of `parse` names any held-out data."""
    return bool(args.valid_data_path or args.hold_out or args.corpus)


def _refuse_idle_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    given = vars(args)
    positions = None if given.get("multi_latent_attention") else args.position_embedding_type
    rope, yarn = (
        (positions == kind, f"--position-embedding-type {kind}, and no latent attention")
        for kind in ("rope", "yarn")
    )
    normed = given.get("qk_layernorm") and given.get("normalization") == "RMSNorm" and positions
    needs = dict.fromkeys(YARN, yarn) | {
        "use_rope_scaling": rope,
        "rotary_seq_len_interpolation_factor": rope,
        "rope_scaling_factor": (args.use_rope_scaling, "--use-rope-scaling"),
        "qk_layernorm_across_heads": (normed, "--qk-layernorm, RMSNorm, and no latent attention"),
        "hold_out": (args.data_path, "--data-path"),
        "valid_data_path": (
            args.data_path and (args.eval_interval or args.keep_checkpoints),
            "--data-path, and --eval-interval or --keep-checkpoints",
        ),
        "eval_interval": (
            holds_out(args) and (args.eval_interval or 0) > 0,
            "a value above 0, and --valid-data-path or --hold-out",
        ),
        "keep_checkpoints": (
            args.save and (args.keep_checkpoints or 0) > 0,
            "a value above 0, and --save",
        ),
        "mask_documents_at": (
            0 <= (args.mask_documents_at or 0) < args.vocab_size,
            "a token below --vocab-size",
        ),
        "lr_wsd_decay_iters": (args.lr_decay_style == "WSD", "--lr-decay-style WSD"),
        "muon_momentum": (args.optimizer == "muon", "--optimizer muon"),
        "muon_extra_scale_factor": (args.optimizer == "muon", "--optimizer muon"),
        "wandb_save_dir": (args.wandb_project, "--wandb-project"),
    }
    for name, (is_met, what) in needs.items():
        if given[name] != parser.get_default(name) and not is_met:
            parser.error(f"--{name.replace('_', '-')} needs {what}")


def _refuse_combinations(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    given = vars(args)
    latent = given.keys() & _FIELDS.keys() - _OF_ANY_ATTENTION - {*OF_THE_MODEL}
    if latent and not given.get("multi_latent_attention"):
        parser.error(f"--{min(latent).replace('_', '-')} needs --multi-latent-attention")
    if given.get("mtp_num_layers") and args.position_embedding_type != "rope":
        parser.error("--mtp-num-layers needs --position-embedding-type rope")
    _refuse_idle_flags(parser, args)
    if args.lr_decay_style == "WSD" and (args.lr_wsd_decay_iters or 0) < 1:
        parser.error("--lr-decay-style WSD needs --lr-wsd-decay-iters above 0")
    if args.optimizer == "muon" and (args.use_distributed_optimizer or given.get("fp16")):
        parser.error("--optimizer muon cannot stand beside --use-distributed-optimizer or --fp16")
    if args.quick_geglu and (args.swiglu or args.squared_relu):
        parser.error("--quick-geglu cannot stand beside --swiglu or --squared-relu")
    if args.overlap_param_gather and not (
        args.use_distributed_optimizer and args.overlap_grad_reduce
    ):
        parser.error(
            "--overlap-param-gather needs --use-distributed-optimizer and --overlap-grad-reduce"
        )
    if args.seq_length % (parts := 2 * given.get("context_parallel_size", 1)) and parts > 2:
        parser.error(f"--context-parallel-size needs a --seq-length that {parts} divides")


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Read the command line (by default this process's) and the environment.

    Returns:
        The flags' values. With `--spec`, `plugin_options` holds ours as a `PluginOptions`.
    """
    parser, argv = _parser(), sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv, argparse.Namespace(origin={}))  # `saving.resume` fills that
    _refuse_combinations(parser, args)
    variables = os.environ | options.flags_as_variables(parser, args, bool(args.spec))
    if args.spec:
        args.plugin_options = _plugin_options(variables, args.seq_length, argv)
    return args


def _plugin_options(
    variables: dict[str, str], seq_length: int, argv: Sequence[str] = ()
) -> PluginOptions:
    mode, length = (options.VARIABLES[f"attention.{name}"] for name in ("mode", "max_seq_length"))
    if variables.get(mode) and not variables.get(length):
        variables = variables | {length: str(seq_length)}
    return PluginOptions.read(variables, argv)


def with_latent_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with every size of the latent attention if the model has one."""
    names = LATENT if settings.get("multi_latent_attention") else ()
    return {name: _LATENT_DEFAULTS.get(name, _FIELDS[name].default) for name in names} | settings


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """What a checkpoint records of the model in `args`: plain values under Megatron's names."""
    names = {*_FIELDS, *OF_THE_MODEL}
    settings = {
        name: value
        for name, value in with_latent_defaults(vars(args)).items()
        if name in names and isinstance(value, int | float | str | list)
    }
    attention = args.plugin_options.attention_flags() if args.spec else {}
    return settings | args.origin | ({ATTENTION_FLAGS: attention} if attention else {})


def of_model(settings: dict[str, Any], flags: dict[str, str]) -> argparse.Namespace:
    """Enough arguments to build a saved model with our layer. The environment is not read.

    Args:
        settings: What `settings_of` gave when the model was saved.
        flags: Our own flags with their values, such as `{"--sparse-attention": "bigbird"}`.
    """
    parser = _parser()
    defaults = {name: parser.get_default(name) for name in OF_THE_MODEL}
    args = argparse.Namespace(**defaults | settings, spec=["moe_megatron", "layer_spec"], seed=1)
    variables = {
        options.VARIABLES[path]: flags[flag]
        for path, flag in options.FLAGS.items()
        if flag in flags
    }
    args.seq_length = args.seq_length or args.max_position_embeddings  # if it was never trained
    args.plugin_options = _plugin_options(variables, args.seq_length)
    return args


def transformer_config(args: argparse.Namespace) -> Any:
    """The `TransformerConfig` for the result of `parse`, with our options attached."""
    is_latent = getattr(args, "multi_latent_attention", False)
    names = _FIELDS if is_latent else _OF_ANY_ATTENTION
    values: dict[str, Any] = _DEFAULTS | (_LATENT_DEFAULTS if is_latent else {})
    values |= {name: value for name, value in vars(args).items() if name in names}
    for name in _ONE_OR_MORE:
        if isinstance(listed := values.get(name), list) and len(listed) == 1:
            values[name] = listed[0]
    if isinstance(backend := values.get("attention_backend"), str):
        if backend not in AttnBackend.__members__:
            remedy = suggest(backend, AttnBackend.__members__)
            raise ConfigError(f"--attention-backend {backend} is not known: {remedy}")
        values["attention_backend"] = AttnBackend[backend]
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((dtype for name, dtype in half.items() if values.get(name)), torch.float32)
    values |= {"params_dtype": dtype, "pipeline_dtype": dtype}
    if args.swiglu:
        values |= {"activation_func": F.silu, "gated_linear_unit": True}
    elif args.squared_relu:
        values |= {"activation_func": squared_relu}
    elif getattr(args, "quick_geglu", False):
        values |= {"activation_func": quick_gelu, "gated_linear_unit": True}
    config = (MLATransformerConfig if is_latent else TransformerConfig)(**values)
    if args.position_embedding_type == "yarn":  # `GPTModel` reads these, which are no fields
        vars(config).update({name: getattr(args, name) for name in YARN}, **_PLAIN_YARN)
    if config.virtual_pipeline_model_parallel_size == 1:  # a layout gives that for none
        config.virtual_pipeline_model_parallel_size = None
    if config.virtual_pipeline_model_parallel_size:
        if config.pipeline_model_parallel_size == 1:
            raise ConfigError(
                "--virtual-pipeline-model-parallel-size needs --pipeline-model-parallel-size"
            )
        # As in the stock script. Batched, two stages would mix up their sends.
        config.overlap_p2p_comm, config.batch_p2p_comm = True, False
    if args.spec:
        args.plugin_options.attach_to(config)
    return config
