"""The keys of a recipe. `moe.*` is `MoEConfig` itself."""

import dataclasses
import math
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from moe_layers import Capacity, MoEConfig, presets
from moe_layers.attention.settings import AttentionSettings
from moe_layers.config import EXPERTS_PER_LAYER, experts_of_layers
from moe_layers.options import (
    ConfigError,
    Option,
    flatten,
    option,
    options_of,
    suggest,
    unflatten,
    value_at,
)
from moe_layers.parallel.sizes import check_layout

# A host has another default for the first, and the second says that there is a capacity.
_STATED = ("routing.bias", "capacity.factor")

# `affects="speed"` marks the keys that may differ when a run resumes.


@dataclass(frozen=True)
class Data:
    text: str | None = option(
        None, help="a UTF-8 text file (default: Python's reference manual)", affects="speed"
    )
    sequence_length: int = option(64, help="tokens (bytes) per sequence", at_least=2)


@dataclass(frozen=True)
class Model:
    layers: int = option(2, help="transformer layers", at_least=1)
    dim: int = option(96, help="width of a token", at_least=2)
    heads: int = option(4, help="attention heads", at_least=1)
    ffn_dim: int = option(256, help="hidden width of the dense layers", at_least=1)
    moe_every: int = option(1, help="every n-th layer is an MoE layer", at_least=1)
    experts_per_layer: tuple[int, ...] | None = option(
        None, help=EXPERTS_PER_LAYER.rule.help, at_least=1
    )
    dropout: float = option(0.0, help="dropout on the residual branches", at_least=0, below=1)


@dataclass(frozen=True)
class Parallel:
    data: int | None = option(None, help="data-parallel ranks", at_least=1, affects="speed")
    expert: int = option(1, help="ranks that share out the experts", at_least=1, affects="speed")
    tensor: int = option(1, help="tensor-parallel ranks", at_least=1, affects="speed")
    expert_tensor: int | None = option(
        None, help="ranks that share one expert (default: tensor)", at_least=1, affects="speed"
    )
    pipeline: int = option(1, help="pipeline stages", at_least=1, affects="speed")

    @property
    def expert_tensor_size(self) -> int:
        return self.expert_tensor or self.tensor

    @property
    def data_size(self) -> int:
        """By default the smallest that gives a stage enough ranks for one copy of its experts."""
        return (
            self.data or math.lcm(self.expert * self.expert_tensor_size, self.tensor) // self.tensor
        )

    @property
    def ranks(self) -> int:
        return self.data_size * self.tensor * self.pipeline


@dataclass(frozen=True)
class Train:
    steps: int = option(100, help="length of the run and its schedule", at_least=1, affects="speed")
    stop_after: int | None = option(
        None, help="save and stop at this step", at_least=1, affects="speed"
    )
    micro_batch: int = option(4, help="sequences per microbatch", at_least=1)
    micro_batches: int = option(4, help="microbatches per step, over all ranks", at_least=1)
    lr: float = option(1e-3, help="peak learning rate; it falls linearly to a tenth", above=0)
    warmup_steps: int = option(10, help="steps over which it rises from 0", at_least=0)
    weight_decay: float = option(0.01, help="AdamW's weight decay", at_least=0)
    clip_norm: float = option(1.0, help="largest gradient norm; 0 is no limit", at_least=0)
    seed: int = option(1, help="seeds weights, data order and dropout", at_least=1, below=2**31)
    precision: str = option("fp32", help="dtype of the model", choices=("fp32", "bf16", "fp16"))
    device: str = option(
        "auto", help="where to run", choices=("auto", "cpu", "cuda"), affects="speed"
    )
    init_from: str | None = option(
        None, help="a checkpoint of the same host and model whose weights start the run"
    )
    save_every: int = option(1000, help="steps between checkpoints", at_least=1, affects="speed")

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_after or self.steps)

    @property
    def final_lr(self) -> float:
        return self.lr / 10


@dataclass(frozen=True)
class _Settings:
    host: str = option(help="fairseq or megatron")
    out: str = option(help="the run's folder; the same one again resumes", affects="speed")
    data: Data = Data()
    model: Model = Model()
    moe: MoEConfig | None = None
    attention: AttentionSettings | None = None
    parallel: Parallel = Parallel()
    train: Train = Train()


@dataclass(frozen=True)
class Recipe(_Settings):
    host_args: tuple[str, ...] = ()

    @property
    def moe_options(self) -> dict[str, Any]:
        """What a host's flags must say, by path. Routing at its default is left to `host_args`."""
        values = flatten(self.moe) | {"experts_per_layer": self.model.experts_per_layer}
        plain = flatten(MoEConfig(1, 1, 1, 1, capacity=Capacity()))
        return {
            path: value
            for path, value in values.items()
            if value is not None
            and (value != plain.get(path) or "." not in path or path in _STATED)
        }

    @property
    def moe_layers(self) -> list[MoEConfig]:
        if self.moe is None:
            return []
        model = self.model
        counts = experts_of_layers(
            model.experts_per_layer, model.layers // model.moe_every, "model.experts_per_layer"
        )
        return [
            dataclasses.replace(self.moe, num_experts=count or self.moe.num_experts)
            for count in counts
        ]

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()

    @property
    def prepared(self) -> Path:
        return self.folder / "data"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"


# A layer's width is `model.dim`.
KEYS = {path: option for path, option in options_of(_Settings).items() if path != "moe.model_dim"}
KEYS["moe.preset"] = presets.PRESET  # it leaves only its values in a `Recipe`
SECTIONS = {path[:at] for path in KEYS for at, letter in enumerate(path) if letter == "."}


def values_of(recipe: Recipe) -> dict[str, Any]:
    """Every key with its value, defaults included."""
    return {path: value_at(recipe, path) for path in KEYS}


def _check(key: str, value: Any) -> Any:
    if key in SECTIONS:
        inner = ", ".join(path for path in KEYS if path.startswith(key + "."))
        raise ConfigError(f"{key}={value!r} is not allowed: it is a section, with the keys {inner}")
    if key not in KEYS:
        raise ConfigError(f"{key} is not a key: {suggest(key, [*KEYS, 'host_args'])}")
    declared: Option = KEYS[key]
    if declared.kind is tuple and isinstance(value, list):
        value = ",".join(value)
    return declared.parse(value, key) if isinstance(value, str) else declared.check(value, key)


def build(values: dict[str, Any], host_args: tuple[str, ...]) -> Recipe:
    """Check the values, by dotted key. None stands for the default."""
    checked = {
        key: _check(key, value)
        for key, value in values.items()
        if value is not None or key not in {*KEYS, *SECTIONS}
    }
    required = [key for key, declared in KEYS.items() if declared.default is MISSING]
    if any(key.startswith("moe.") for key in checked):
        required += ["moe.num_experts", "moe.hidden_dim"]
        checked["moe.model_dim"] = checked.get("model.dim", Model.dim)
    if any(key.startswith("attention.") for key in checked):
        required.append("attention.mode")
    for key in required:
        if checked.get(key) in (None, ""):
            raise ConfigError(f"{key} is missing: {KEYS[key].rule.help}")
    try:
        settings = unflatten(_Settings, _with_preset(checked, values))
        members = {one.name: getattr(settings, one.name) for one in dataclasses.fields(settings)}
        recipe = Recipe(**members, host_args=host_args)
        _check_together(recipe)
    except ConfigError as error:
        text = str(error).replace("MoEConfig.", "moe.").replace("Capacity.", "moe.capacity.")
        raise ConfigError(text) from None
    return recipe


def _with_preset(checked: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A key or a section that is null has its plain default, not the preset's value."""
    if not checked.get("moe.preset"):
        return checked
    nulls = tuple(f"{key}." for key, value in given.items() if value is None and key != "moe")
    stated = dict.fromkeys(key for key in KEYS if f"{key}.".startswith(nulls)) | checked
    of_moe = {key[4:]: value for key, value in stated.items() if key.startswith("moe.")}
    # One config serves all layers, so it gets what the preset gives for each of their sizes.
    counts = checked.get("model.experts_per_layer") or [of_moe["num_experts"]]
    first, *others = (
        presets.fill(checked["moe.preset"], of_moe | {"num_experts": count}) for count in counts
    )
    filled = {
        path: value
        for path, value in first.items()
        if path == "num_experts" or all(other.get(path) == value for other in others)
    }
    return checked | {f"moe.{path}": value for path, value in filled.items()}


def require_divisor(name: str, size: int, divided: str, value: int) -> None:
    if value % size:
        divisors = [divisor for divisor in range(1, min(value, 2**16) + 1) if value % divisor == 0]
        nearest = sorted(divisors, key=lambda divisor: abs(divisor - size))[:2]
        raise ConfigError(
            f"{name}={size} is not allowed: use a divisor of {divided} ({value}), "
            f"such as {' or '.join(map(str, sorted(nearest)))}"
        )


def _check_together(recipe: Recipe) -> None:
    model, parallel = recipe.model, recipe.parallel
    require_divisor("model.heads", model.heads, "model.dim", model.dim)
    if recipe.moe and model.moe_every > model.layers:
        raise ConfigError(
            f"model.moe_every={model.moe_every} leaves no MoE layer: "
            f"use at most model.layers ({model.layers}), or moe=null for a dense model"
        )
    if recipe.attention:
        recipe.attention.layers_of(model.layers)
        longest, length = recipe.attention.max_seq_length, recipe.data.sequence_length
        if longest and longest < length:
            raise ConfigError(
                f"attention.max_seq_length={longest} is not allowed: "
                f"use at least data.sequence_length ({length})"
            )
    for layer in recipe.moe_layers:
        try:
            stage = parallel.data_size * parallel.tensor
            # Where `data` is not given, it follows whichever layout is chosen instead.
            any_stage = math.lcm(stage, layer.num_experts * parallel.expert_tensor_size)
            ranks = stage if parallel.data else any_stage
            check_layout(parallel.expert, parallel.expert_tensor_size, ranks, layer)
        except ConfigError as error:
            raise ConfigError(
                f"parallel.expert and parallel.expert_tensor (which defaults to tensor): {error}"
            ) from None
    if not recipe.moe and model.experts_per_layer:
        raise ConfigError("model.experts_per_layer needs experts, and moe is null")
    if not recipe.moe and (parallel.expert > 1 or parallel.expert_tensor):
        raise ConfigError(
            "parallel.expert and parallel.expert_tensor need experts, and moe is null"
        )
    if recipe.train.micro_batches % parallel.data_size:
        raise ConfigError(
            f"train.micro_batches={recipe.train.micro_batches} cannot be shared among "
            f"{parallel.data_size} data-parallel ranks: use a multiple of that, or fewer ranks"
        )
