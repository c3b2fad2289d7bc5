"""A model's weights in no particular format, and the checks that every reader needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_layers import stamp
from moe_layers.checkpoint.lazy import LazyTensor, UnreadableTensor
from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError

PLAIN_PYTORCH = "pytorch"  # the `Weights.host` of a model that belongs to no framework
_SHOWN = 5


@dataclass(frozen=True)
class Weights:
    """A model's weights between two formats: what a reader returns and a writer takes.

    Attributes:
        host: the framework whose model has these keys; "pytorch" for any model of the user's own.
        tensors: whole tensors, by key.
        settings: the host's description of the model, in values that JSON can hold.
        step: the training step, if the source records it.
        format: the source's format, as `inspect` shows it.
        layout: the parallel sizes that the source was saved with, as far as it says.
        optimizer_bytes: the size of the source's optimizer state, which is not converted.
        verify: compares the source's checksums. None if it has none.
    """

    host: str
    tensors: dict[str, LazyTensor]
    settings: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    format: str = ""
    layout: Mapping[str, int] = field(default_factory=dict)
    optimizer_bytes: int = 0
    verify: Callable[[], None] | None = None

    def required_settings(self) -> dict[str, Any]:
        """Get the settings, for a conversion that cannot do without them.

        Returns:
            `settings`, which are not empty.
        """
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


def with_version(name: str, tensors: Mapping[str, LazyTensor]) -> str:
    """Describe a host's format for `inspect`.

    Args:
        name: the host's format.
        tensors: the checkpoint's.

    Returns:
        The name, followed by the version of its stamps if it has any.
    """
    versions = {stamp.version_of(t.read()) for key, t in tensors.items() if key.endswith(stamp.KEY)}
    return f"{name}, with moe-layers format {max(versions)}" if versions else name


def stamped(prefix: str, config: MoEConfig) -> dict[str, LazyTensor]:
    """Make a layer's version stamp.

    Args:
        prefix: the start of the layer's keys.
        config: the layer's.

    Returns:
        The stamp under its key.
    """
    return {prefix + stamp.KEY: LazyTensor.of(stamp.encode(config))}


def listed(names: Iterable[str]) -> str:
    """Shorten a list for an error message.

    Args:
        names: in any order.

    Returns:
        The first five in sorted order, and the number of the others.
    """
    names = sorted(names)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def total_bytes(value: Any) -> int:
    """Measure a part of a checkpoint.

    Args:
        value: nested dicts, lists and tuples.

    Returns:
        The size of the tensors in it.
    """
    if isinstance(value, dict | list | tuple):
        return sum(map(total_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, LazyTensor) else 0


class TensorPool:
    """A source's tensors, which a reader takes one by one, so that none is skipped unnoticed.

    Args:
        tensors: by key.
        source: what errors call it, such as its path.

    Attributes:
        left: those that were not taken yet.
    """

    def __init__(self, tensors: Mapping[str, Any], source: object) -> None:
        self.left, self._source = dict(tensors), source

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def shape(self, key: str) -> tuple[int, ...]:
        """Look at a tensor without taking it.

        Args:
            key: its key.

        Returns:
            Its shape.

        Raises:
            ConfigError: there is no such tensor.
        """
        if isinstance(tensor := self.left.get(key), UnreadableTensor):
            raise ConfigError(
                f"{key} is not a plain dense tensor in {self._source} ({tensor.kind}): "
                "save it as one"
            )
        if not isinstance(tensor, LazyTensor):
            raise ConfigError(f"{self._source} lacks the tensor {key}: give a whole checkpoint")
        return tensor.shape

    def take(self, key: str, shape: Sequence[int | None] | None = None) -> LazyTensor:
        """Take a tensor out of the pool.

        Args:
            key: its key.
            shape: the shape that it must have, with None for any size.

        Returns:
            The tensor.

        Raises:
            ConfigError: it is missing or has another shape.
        """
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
        tensor: LazyTensor = self.left.pop(key)
        return tensor

    def finish(self, prefix: str = "") -> None:
        """Refuse the tensors that were not taken.

        Args:
            prefix: only keys that start with it count.
        """
        if over := [key for key in self.left if key.startswith(prefix)]:
            raise ConfigError(
                f"{self._source} holds {listed(over)}, which the target has no place for"
            )

    def rest(self) -> dict[str, LazyTensor]:
        """Take all that is left, such as the tensors of the user's own modules.

        Returns:
            The tensors, by key.
        """
        return {key: self.take(key) for key in list(self.left)}


def refuse_features(settings: Mapping[str, Any], allowed: Mapping[str, Any], target: str) -> None:
    """Refuse, by name, a setting that the target has no counterpart of.

    Args:
        settings: the source's.
        allowed: for each setting, the one value that it may have if it is set.
        target: what the error calls the target.
    """
    for name, value in allowed.items():
        if (found := settings.get(name)) is not None and found != value and (found or value):
            raise ConfigError(f"{name}={found!r} cannot be converted: {target} has only {value!r}")
