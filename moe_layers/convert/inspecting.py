"""What a checkpoint holds, and whether it is whole."""

import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from moe_layers import stamp
from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.config import MoEConfig
from moe_layers.convert.converting import read_verified
from moe_layers.convert.finding import find
from moe_layers.convert.host_flags import host_flags
from moe_layers.options import ConfigError, as_text, flatten, options_of

_EXPERTS = r"(^|\.)experts\.(experts\.|w_in|w_out|in_proj|out_proj)"
_NORMS_IN_A_ROW = 8


@dataclass(frozen=True)
class Inspection:
    """What `inspect_checkpoint` found. `str` gives the table that `moe-layers inspect` prints.

    Attributes:
        path: the checkpoint itself, if a folder of several was given.
        format: its format and version.
        step: the training step, if it is recorded.
        layout: the parallel sizes that it was saved with, as far as they are recorded.
        layers: the config of each MoE layer that has a version stamp, by the layer's name.
        parameters: the number of elements in its floating-point tensors.
        expert_parameters: how many of those are in routed experts.
        weight_bytes: the size of the model's tensors.
        optimizer_bytes: the size of the optimizer's state.
        flags: the words with which its host builds the model.
        checksums: whether it has any. Without them only the files' sizes were checked.
        expert_norms: by layer, the L2 norm of each routed expert's weights and biases together.
            Empty unless they were asked for.
    """

    path: Path
    format: str
    step: int | None
    layout: Mapping[str, int]
    layers: Mapping[str, MoEConfig]
    parameters: int
    expert_parameters: int
    weight_bytes: int
    optimizer_bytes: int
    flags: Sequence[str]
    checksums: bool
    expert_norms: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def __str__(self) -> str:
        alike = defaultdict(list)
        for name, config in self.layers.items():
            alike[config].append(name or "the model")
        rows = [
            ("checkpoint", self.path),
            ("format", self.format),
            ("step", "not recorded" if self.step is None else self.step),
            ("saved on", ", ".join(f"{k} {v}" for k, v in self.layout.items()) or "not recorded"),
            ("weights", f"{self.parameters:,} numbers, {self.expert_parameters:,} in experts"),
            (
                "sizes",
                f"weights {_size(self.weight_bytes)}, optimizer {_size(self.optimizer_bytes)}",
            ),
        ]
        for config, names in alike.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            rows += [("MoE layers", names[0] + more), ("  config", _stated(config))]
        for name, norms in self.expert_norms.items():
            rows.append(("norms", f"of the experts of {name or 'the model'}, from 0"))
            for at in range(0, len(norms), _NORMS_IN_A_ROW):
                shown = (f"{norm:<#10.4g}" for norm in norms[at : at + _NORMS_IN_A_ROW])
                rows.append((f"  {at}", " ".join(shown).rstrip()))
        rows += [("flags", shlex.join(self.flags))] if self.flags else []
        checked = "every checksum matches" if self.checksums else "by size; it has no checksums"
        return "\n".join(
            f"{name:<12}{value}" for name, value in [*rows, ("whole", f"yes, {checked}")]
        )


def _size(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def _stated(config: MoEConfig) -> str:
    options = options_of(MoEConfig)
    return " ".join(
        f"{path}={as_text(value)}"
        for path, value in flatten(config).items()
        if path in ("top_k", "activation") or value != options[path].default
    )


def _expert_norms(tensors: Mapping[str, LazyTensor]) -> dict[str, list[float]]:
    """One expert's matrix is in memory at a time."""
    parts = defaultdict(list)
    for key, tensor in tensors.items():
        if found := re.search(_EXPERTS, key):
            experts = (tensor.at(expert).read().double() for expert in range(tensor.shape[0]))
            parts[key[: found.start()]].append([float(torch.linalg.norm(one)) for one in experts])
    return {
        name: [math.hypot(*norms) for norms in zip(*of_tensors, strict=True)]
        for name, of_tensors in parts.items()
    }


def inspect_checkpoint(path: str | os.PathLike[str], *, norms: bool = False) -> Inspection:
    """Describe a checkpoint, and compare all of its checksums.

    Args:
        path: a checkpoint of any registered format, or a folder of several (for its latest).
        norms: whether to work out each expert's norm.

    Returns:
        What it holds.

    Raises:
        ConfigError: it is not whole. The message names the file.
    """
    weights = read_verified(found := find(path))
    floats = {key: t for key, t in weights.tensors.items() if t.dtype.is_floating_point}
    floats = {key: t for key, t in floats.items() if not key.endswith(stamp.KEY)}
    if norms and not any(re.search(_EXPERTS, key) for key in floats):
        raise ConfigError(f"{found.path} holds no experts, so they have no norms: ask for none")
    return Inspection(
        found.path,
        weights.format,
        weights.step,
        weights.layout,
        {prefix.rstrip("."): config for prefix, config in weights.layers.items()},
        sum(tensor.numel for tensor in floats.values()),
        sum(tensor.numel for key, tensor in floats.items() if re.search(_EXPERTS, key)),
        sum(tensor.nbytes for tensor in weights.tensors.values()),
        weights.optimizer_bytes,
        host_flags(weights),
        weights.verify is not None,
        _expert_norms(floats) if norms else {},
    )
