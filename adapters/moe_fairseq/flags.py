"""The models' flags, and the `MoEConfig` that they stand for."""

# fairseq reads a field's type from its text, and knows `Optional[str]` but not `str | None`.
# ruff: noqa: UP045

import dataclasses
from dataclasses import dataclass
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass

from moe_layers import MoEConfig
from moe_layers.attention import settings
from moe_layers.options import ConfigError, Option, options_of, unflatten

OPTIONS = options_of(MoEConfig)
# Options that go by the name they have on fairseq's `moe` branch. Others are --moe-<option>.
_BRANCH_NAMES = {"num_experts": "moe_expert_count", "hidden_dim": "moe_expert_ffn_dim"}
# The stock flags give the width, and the criterion weighs the balance loss.
FIELDS = {
    path: _BRANCH_NAMES.get(path, "moe_" + option.flag.replace("-", "_"))
    for path, option in OPTIONS.items()
    if path not in ("model_dim", "losses.balance")
}
PARALLEL_SIZES = ("moe_expert_parallel_size", "moe_tensor_parallel_size")
ATTENTION_FIELDS = {path: name[2:].replace("-", "_") for path, name in settings.FLAGS.items()}
_ACTIVATIONS = {
    "relu": "relu",
    "relu_squared": "squared_relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_DEFAULT_NOTES = {
    "hidden_dim": "the dense layers'",
    "activation": "--activation-fn",
    "bias": "true",
    "dropout": "--activation-dropout",
}


def flag(field: str) -> str:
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
    moe_normalize_gate_prob_before_dropping: bool = _field(False, "always in force")
    moe_second_expert_policy: str = _field("all", "only 'all': the choice is deterministic")
    moe_eval_capacity_token_fraction: float = _field(-1.0, "at most 0 (as in training), or 1")
    moe_batch_prioritized_routing: bool = _field(False, "not supported")
    moe_normalize_expert_grad: str = _field("world_size", "only 'world_size'")
    moe_expert_parallel_size: int = _field(1, "ranks that share out the experts")
    moe_tensor_parallel_size: int = _field(1, "ranks that share out each expert, and one batch")
    sparse_attention_in: Optional[str] = _field(None, "encoder or decoder (default: both)")
    moe_gradients_dir: Optional[str] = _field(None, "store each step's raw gradients here")
    moe_metrics_file: Optional[str] = _field(
        None, "a line of JSON per step; repeated steps are replaced"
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
    """A flag's value, from a Namespace or a hydra config, either of which may lack it."""
    value = getattr(args, name, None)
    declared = MoEFlags.__dataclass_fields__.get(name)
    return declared.default if value is None and declared else value


def moe_positions(args: Any, stack: str, depth: int) -> list[int]:
    """The indices of the MoE layers in the `stack`: "encoder" or "decoder"."""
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
    fraction = read(args, "moe_eval_capacity_token_fraction")
    reasons = {
        "moe_second_expert_policy": (
            read(args, "moe_second_expert_policy") != "all",
            "routing is deterministic here: use 'all'",
        ),
        "moe_eval_capacity_token_fraction": (
            0 < fraction < 1 or (fraction >= 1 and read(args, FIELDS["capacity.factor"])),
            "evaluation has no capacity of its own, and routes as training does: leave it out",
        ),
        "moe_batch_prioritized_routing": (
            read(args, "moe_batch_prioritized_routing"),
            "no tokens are dropped by score: leave it out",
        ),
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
    }
    for name, (refused, reason) in reasons.items():
        if refused:
            raise ConfigError(
                f"{flag(name)}={read(args, name)} cannot be used with MoE layers: {reason}"
            )


def layer_config(args: Any, model_dim: int, dense_dim: int, dense_dropout: float) -> MoEConfig:
    """Unless flags say otherwise, an expert is built like the feed-forward that it replaces."""
    _refuse_what_cannot_be_honoured(args)
    given = {path: read(args, name) for path, name in FIELDS.items()}
    given["hidden_dim"] = given["hidden_dim"] or None  # the branch writes 0 for the default
    values: dict[str, Any] = {
        "model_dim": model_dim,
        "hidden_dim": dense_dim,
        "bias": True,
        "dropout": dense_dropout,
    }
    values |= {
        path: OPTIONS[path].parse(str(value), flag(FIELDS[path]))
        for path, value in given.items()
        if value is not None
    }
    if "num_experts" not in values:
        raise ConfigError("the model has MoE layers but no experts: add --moe-expert-count N")
    if read(args, "moe_top1_expert") and values.setdefault("top_k", 1) != 1:
        raise ConfigError(f"--moe-top1-expert contradicts --moe-top-k {values['top_k']}: drop one")
    if (top_k := values.get("top_k", OPTIONS["top_k"].default)) > values["num_experts"]:
        raise ConfigError(
            f"--moe-top-k {top_k} is not allowed: "
            f"use 1 to --moe-expert-count ({values['num_experts']})"
        )
    if "activation" not in values:
        name = str(read(args, "activation_fn"))
        if name not in _ACTIVATIONS:
            raise ConfigError(
                f"--activation-fn {name} has no fused kernel: "
                f"give the experts --moe-activation, {OPTIONS['activation'].allowed}"
            )
        values["activation"] = _ACTIVATIONS[name]
    return unflatten(MoEConfig, values)


def attention_settings(args: Any, stack: str) -> Any:
    """An `AttentionSettings` for the `stack`, or None for fairseq's own attention."""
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
