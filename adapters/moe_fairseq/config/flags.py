"""The models' flags, and the `MoEConfig` that they stand for."""

# fairseq reads a field's type from its text, and knows `Optional[str]` but not `str | None`.
# ruff: noqa: UP045

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass

from moe_layers import MoEConfig, presets
from moe_layers.attention import settings
from moe_layers.config import EXPERTS_PER_LAYER
from moe_layers.convert.formats.fairseq import ACTIVATIONS, POLICIES, WITHOUT_FLAG, field_of
from moe_layers.options import ConfigError, Option, as_text, options_of, suggest, unflatten

OPTIONS = options_of(MoEConfig) | {
    option.path: option for option in (presets.PRESET, EXPERTS_PER_LAYER)
}
FIELDS = {path: field_of(path) for path in OPTIONS if path not in WITHOUT_FLAG}
PARALLEL_SIZES = ("moe_expert_parallel_size", "moe_tensor_parallel_size")
ATTENTION_FIELDS = {path: name[2:].replace("-", "_") for path, name in settings.FLAGS.items()}
_NO_PRUNING = "it prunes dense feed-forwards: leave it out"
_DEFAULT_NOTES = {
    "hidden_dim": "the dense layers'",
    "activation": "--activation-fn",
    "bias": "true",
    "dropout": "--activation-dropout",
}


def flag(field: str) -> str:
    """The flag of a config field: `moe_freq` gives `--moe-freq`."""
    return "--" + field.replace("_", "-")


def _field(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass
class _AdapterFlags(FairseqDataclass):
    moe_freq: int = _field(0, "layer i is an MoE layer when (i + 1) %% N == 0")
    encoder_moe_freq: int = _field(0, "--moe-freq for the encoder alone")
    decoder_moe_freq: int = _field(0, "--moe-freq for the decoder alone")
    encoder_moe_layers: Optional[str] = _field(None, "the encoder's MoE layers, such as 1,3")
    decoder_moe_layers: Optional[str] = _field(None, "the decoder's MoE layers, such as 1,3")
    moe_top1_expert: bool = _field(False, "the same as --moe-top-k 1")
    moe_gating_use_fp32: bool = _field(False, "always in force")
    use_moe_pad_mask: bool = _field(False, "always in force")
    moe_normalize_gate_prob_before_dropping: bool = _field(
        False, "the same as --moe-routing-renormalize-after-drop false"
    )
    moe_second_expert_policy: Optional[str] = _field(None, "all, sampling or random")
    moe_eval_capacity_token_fraction: Optional[float] = _field(
        None, "an expert's capacity in evaluation as a share of the tokens; 0 or less: unchanged"
    )
    moe_batch_prioritized_routing: bool = _field(
        False, "the same as --moe-capacity-overflow batch_priority"
    )
    moe_normalize_expert_grad: str = _field("world_size", "only 'world_size'")
    moe_expert_parallel_size: int = _field(1, "expert parallelism: ranks that split the experts")
    moe_tensor_parallel_size: int = _field(1, "tensor parallelism: ranks that split each expert")
    sparse_attention_in: Optional[str] = _field(None, "encoder or decoder (default: both)")
    moe_gradients_dir: Optional[str] = _field(None, "store each step's raw gradients here")
    moe_stop_file: Optional[str] = _field(None, "save and stop once this file exists")
    moe_metrics_file: Optional[str] = _field(
        None, "a line of JSON per step; repeated steps are replaced"
    )
    moe_eval_every: int = _field(0, "log valid_loss at step 0, every N steps and at the last")
    moe_keep_checkpoints: int = _field(0, "keep the last N saves, and the best by valid_loss")
    moe_total_steps: int = _field(0, "the run's last step, if --max-update stops it earlier")
    moe_flops_per_token: Optional[float] = _field(None, "the model's, to log its TFLOP/s")
    moe_wandb_dir: Optional[str] = _field(None, "W&B's folder; the same one continues its run")
    moe_blend: Optional[str] = _field(None, "NAME=WEIGHT for each data folder, with commas")
    document_ends: Optional[str] = _field(
        None, "mask packed documents, which end at these indices of the dictionary, such as 2"
    )


def _derived_field(name: str, option: Option) -> tuple[str, Any, Any]:
    # fairseq makes a switch of a bool, which could not say "false".
    kind = str if option.kind in (bool, tuple) else option.kind
    note = f" (default: {_DEFAULT_NOTES[option.path]})" if option.path in _DEFAULT_NOTES else ""
    return name, Optional[kind], _field(None, f"{option.rule.help}: {option.allowed}{note}")


MoEFlags: Any = dataclasses.make_dataclass(
    "MoEFlags",
    [_derived_field(name, OPTIONS[path]) for path, name in FIELDS.items()]
    + [_derived_field(name, settings.OPTIONS[path]) for path, name in ATTENTION_FIELDS.items()],
    bases=(_AdapterFlags,),
    namespace={"__module__": __name__},
)


def read(args: Any, name: str) -> Any:
    """The value of the field `name` in `args`, a Namespace or hydra config; else its default."""
    value = getattr(args, name, None)
    declared = MoEFlags.__dataclass_fields__.get(name)
    return declared.default if value is None and declared else value


def moe_positions(args: Any, stack: str, depth: int) -> list[int]:
    """Which layers of a stack are MoE layers.

    Args:
        args: The model's flags, as a Namespace or a hydra config.
        stack: "encoder" or "decoder".
        depth: The stack's number of layers.

    Returns:
        Their indices, from 0 and in order.
    """
    listed = read(args, f"{stack}_moe_layers")
    if listed is not None:
        words = [word.strip() for word in str(listed).split(",") if word.strip()]
        if not all(word.isdecimal() and int(word) < depth for word in words):
            raise ConfigError(
                f"--{stack}-moe-layers {listed} is not allowed: "
                f"use numbers from 0 to {depth - 1}, separated by commas"
            )
        return sorted({int(word) for word in words})
    frequencies = {name: read(args, name) for name in ("moe_freq", f"{stack}_moe_freq")}
    for name, value in frequencies.items():
        if value < 0:
            raise ConfigError(f"{flag(name)} {value} is not allowed: use 0 (none) or more")
    every = max(frequencies.values())
    return [index for index in range(depth) if every and (index + 1) % every == 0]


def _refuse_what_cannot_be_honoured(args: Any) -> None:
    reasons = {
        "moe_normalize_expert_grad": (
            read(args, "moe_normalize_expert_grad") != "world_size",
            "it would tie the result to the parallel layout: use 'world_size'",
        ),
        "scale_fc": (read(args, "scale_fc"), "the fused experts hold no layer norm: leave it out"),
        "quant_noise_pq": (read(args, "quant_noise_pq"), "the experts would get none: use 0"),
        "quant_noise_scalar": (
            read(args, "quant_noise_scalar"),
            "the experts would get none: use 0",
        ),
        "base_layers": (read(args, "base_layers"), "those are another kind of MoE layer: use 0"),
        "ffn_reg_scale_factor": (read(args, "ffn_reg_scale_factor"), _NO_PRUNING),
        "ffn_blocks_to_remove": ((read(args, "ffn_blocks_to_remove") or 0) > 0, _NO_PRUNING),
    }
    if messages := [
        f"{flag(name)}={read(args, name)} cannot be used with MoE layers: {reason}"
        for name, (refused, reason) in reasons.items()
        if refused
    ]:
        raise ConfigError("\n".join(messages))


def _of_branch_flags(args: Any, has_capacity: bool) -> Iterator[tuple[str, str, Any]]:
    """Each of the `moe` branch's routing flags that is given, with its option and value."""
    if read(args, "moe_top1_expert"):
        yield "moe_top1_expert", "top_k", 1
    if read(args, name := "moe_normalize_gate_prob_before_dropping"):
        yield name, "routing.renormalize_after_drop", False
    if (policy := read(args, name := "moe_second_expert_policy")) is not None:
        if policy not in POLICIES:
            raise ConfigError(f"{flag(name)} {policy} is not allowed: {suggest(policy, POLICIES)}")
        yield name, "noise.second_expert", POLICIES[policy]
    fraction = read(args, "moe_eval_capacity_token_fraction")
    limits = {
        "moe_batch_prioritized_routing": read(args, "moe_batch_prioritized_routing"),
        "moe_eval_capacity_token_fraction": 0 < (fraction or 0) < 1,
    }
    if not has_capacity:
        if asked := [name for name, given in limits.items() if given]:
            raise ConfigError(
                f"{flag(asked[0])} needs a capacity, and no token is dropped: "
                "add --moe-preset fairseq or --moe-capacity-factor"
            )
        return
    if limits[name := "moe_batch_prioritized_routing"]:
        yield name, "capacity.overflow", "batch_priority"
    # A checkpoint may store -1 although the flag was not given.
    if fraction is not None and (fraction > 0 or read(args, "moe_preset")):
        yield "moe_eval_capacity_token_fraction", "capacity.eval_fraction", max(fraction, 0.0)


def given_options(args: Any) -> dict[str, Any]:
    """The `MoEConfig` options that `--moe-<option>` flags in `args` set: parsed values by path."""
    given = {path: read(args, name) for path, name in FIELDS.items()}
    given["hidden_dim"] = given["hidden_dim"] or None  # the branch writes 0 for the default
    return {
        path: OPTIONS[path].parse(str(value), flag(FIELDS[path]))
        for path, value in given.items()
        if value is not None
    }


def layer_config(
    args: Any,
    model_dim: int,
    dense_dim: int,
    dense_dropout: float,
    experts: int | None = None,
    dense_activation: str | None = None,
) -> MoEConfig:
    """The config of one MoE layer. By default an expert is like the feed-forward that it replaces.

    Args:
        args: The model's flags, as a Namespace or a hydra config.
        model_dim: The stack's width.
        dense_dim: The dense feed-forward's hidden width.
        dense_dropout: Its activation dropout.
        experts: This layer's number of experts, if not `--moe-expert-count`.
        dense_activation: fairseq's name for the dense activation, if not `--activation-fn`.

    Raises:
        ConfigError: For a flag that cannot be honoured, or two that contradict each other.
    """
    _refuse_what_cannot_be_honoured(args)
    values: dict[str, Any] = {
        "model_dim": model_dim,
        "hidden_dim": dense_dim,
        "bias": True,
        "dropout": dense_dropout,
    }
    values |= given_options(args) | ({"num_experts": experts} if experts else {})
    if "num_experts" not in values:
        raise ConfigError("the model has MoE layers but no experts: add --moe-expert-count N")
    preset = values.get("preset")
    has_capacity = any(path.startswith("capacity.") for path in presets.fill(preset, values))
    for name, path, value in _of_branch_flags(args, has_capacity):
        if values.setdefault(path, value) != value:
            raise ConfigError(
                f"{flag(name)} contradicts {flag(FIELDS[path])} {as_text(values[path])}: drop one"
            )
    values = presets.fill(preset, values)
    if (top_k := values.get("top_k", OPTIONS["top_k"].default)) > values["num_experts"]:
        raise ConfigError(
            f"--moe-top-k {top_k} is not allowed: "
            f"use 1 to --moe-expert-count ({values['num_experts']})"
        )
    if "activation" not in values:
        name = dense_activation or str(read(args, "activation_fn"))
        if name not in ACTIVATIONS:
            raise ConfigError(
                f"--activation-fn {name} has no fused kernel: "
                f"give the experts --moe-activation, {OPTIONS['activation'].allowed}"
            )
        values["activation"] = ACTIVATIONS[name]
    return unflatten(MoEConfig, values)


def attention_settings(args: Any, stack: str) -> Any:
    """What the `--sparse-attention` flags ask of a stack.

    Args:
        args: The model's flags, as a Namespace or a hydra config.
        stack: "encoder" or "decoder".

    Returns:
        An `AttentionSettings`, or None for fairseq's own attention.
    """
    sparse = settings.from_flags(
        {
            path: settings.OPTIONS[path].parse(str(value), flag(name))
            for path, name in ATTENTION_FIELDS.items()
            if (value := read(args, name)) is not None
        }
    )
    where = read(args, "sparse_attention_in")
    if where is not None and (where not in ("encoder", "decoder") or not sparse):
        raise ConfigError(
            f"--sparse-attention-in {where} is not allowed: "
            "use encoder or decoder, together with --sparse-attention MODE"
        )
    return sparse if where in (None, stack) else None
