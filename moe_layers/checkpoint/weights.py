"""A model's weights between two formats."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_layers import stamp
from moe_layers.checkpoint.lazy import Lazy
from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError

_SHOWN = 5


@dataclass(frozen=True)
class Weights:
    host: str  # whose model the names are those of: pytorch, fairseq or megatron
    tensors: dict[str, Lazy]
    settings: dict[str, Any] = field(default_factory=dict)  # the host's, as JSON can hold them
    step: int | None = None
    # Of the source:
    format: str = ""
    layout: Mapping[str, int] = field(default_factory=dict)
    optimizer_bytes: int = 0
    verify: Callable[[], None] | None = None  # compares every checksum, if it has any

    def described(self) -> dict[str, Any]:
        if not self.settings:
            raise ConfigError(
                "the checkpoint does not describe its model: resume it for a step, and use that one"
            )
        return self.settings

    @property
    def layers(self) -> dict[str, MoEConfig]:
        """The MoE layers that have a stamp, by the prefix of their keys."""
        return {
            (prefix := key.removesuffix(stamp.KEY)): stamp.config_of(
                tensor.read(), f"the MoE layer {prefix}".rstrip(". ")
            )
            for key, tensor in self.tensors.items()
            if key.rpartition(".")[2] == stamp.KEY
        }


def with_version(name: str, tensors: Mapping[str, Lazy]) -> str:
    """A host's format, and ours within it."""
    versions = {stamp.version_of(t.read()) for key, t in tensors.items() if key.endswith(stamp.KEY)}
    return f"{name}, with moe-layers format {max(versions)}" if versions else name


def stamped(prefix: str, config: MoEConfig) -> dict[str, Lazy]:
    return {prefix + stamp.KEY: Lazy.of(stamp.encode(config))}


def listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def total_bytes(value: Any) -> int:
    """Of the tensors in nested dicts and lists."""
    if isinstance(value, dict | list | tuple):
        return sum(map(total_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Lazy) else 0


class Pile:
    """A source's tensors. Each must be taken, with the right shape, so that none is skipped."""

    def __init__(self, tensors: Mapping[str, Any], source: object) -> None:
        self.left, self._source = dict(tensors), source

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def shape(self, key: str) -> tuple[int, ...]:
        if not isinstance(tensor := self.left.get(key), Lazy):
            raise ConfigError(f"{self._source} lacks the tensor {key}: give a whole checkpoint")
        return tensor.shape

    def take(self, key: str, shape: Sequence[int | None] | None = None) -> Lazy:
        """None stands for any size."""
        found = self.shape(key)
        if shape is not None and not (
            len(found) == len(shape)
            and all(wanted in (None, size) for wanted, size in zip(shape, found, strict=True))
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ConfigError(
                f"{key} has shape {[*found]} in {self._source}, where the model's settings and "
                f"its other tensors give [{expected}]"
            )
        tensor: Lazy = self.left.pop(key)
        return tensor

    def finish(self, prefix: str = "") -> None:
        if over := [key for key in self.left if key.startswith(prefix)]:
            raise ConfigError(
                f"{self._source} holds {listed(over)}, which the target has no place for"
            )

    def rest(self) -> dict[str, Lazy]:
        """What belongs to the user's own modules, and passes through."""
        return {key: self.take(key) for key in list(self.left)}


def refuse_features(settings: Mapping[str, Any], allowed: Mapping[str, Any], target: str) -> None:
    """Each of the `allowed` settings must be unset, or have that value."""
    for name, value in allowed.items():
        if (found := settings.get(name)) is not None and found != value and (found or value):
            raise ConfigError(f"{name}={found!r} cannot be converted: {target} has only {value!r}")
