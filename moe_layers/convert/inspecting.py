"""What a checkpoint holds, and whether it is whole."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_layers import stamp
from moe_layers.config import MoEConfig
from moe_layers.convert import converting, finding
from moe_layers.convert.formats import fairseq, megatron
from moe_layers.options import as_text, flatten, options_of

_EXPERTS = r"(^|\.)experts\.(experts\.|w_in|w_out|in_proj|out_proj)"
_FLAGS = {"fairseq": fairseq.flags, "megatron": megatron.flags}


@dataclass(frozen=True)
class Inspection:
    path: Path
    format: str
    step: int | None
    layout: Mapping[str, int]  # that it was saved on, as far as it says
    layers: Mapping[str, MoEConfig]  # by their names
    parameters: int
    expert_parameters: int
    weight_bytes: int
    optimizer_bytes: int
    flags: Sequence[str]  # that build the model in its host
    checksums: bool  # whether it has any; else only its files' sizes could be checked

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


def inspect_checkpoint(path: str | os.PathLike[str]) -> Inspection:
    """Reads every byte. If the checkpoint is not whole, the error names the file."""
    kind, found = finding.find(path)
    weights = converting.read(kind, found)
    floats = {key: t for key, t in weights.tensors.items() if t.dtype.is_floating_point}
    floats = {key: t for key, t in floats.items() if not key.endswith(stamp.KEY)}
    return Inspection(
        found,
        weights.format,
        weights.step,
        weights.layout,
        {prefix.rstrip("."): config for prefix, config in weights.layers.items()},
        sum(tensor.numel for tensor in floats.values()),
        sum(tensor.numel for key, tensor in floats.items() if re.search(_EXPERTS, key)),
        sum(tensor.nbytes for tensor in weights.tensors.values()),
        weights.optimizer_bytes,
        _FLAGS[weights.host](weights) if weights.host in _FLAGS else [],
        weights.verify is not None,
    )
