"""`Format`: all that `convert`, `inspect` and `upcycle` know about a kind of checkpoint."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from moe_layers.checkpoint.lazy import LazyTensor
from moe_layers.checkpoint.weights import Weights
from moe_layers.config import MoEConfig
from moe_layers.convert.options import Options
from moe_layers.options import ConfigError


class Upcycling(Protocol):
    """How a host's dense feed-forward gives way to an MoE layer.

    A `layer` is the start of one transformer layer's keys, such as `decoder.layers.1.`.

    Attributes:
        linears: the names of the feed-forward's two linear layers within a layer.
        obsolete: other keys within a layer that go when the feed-forward goes.
        layer_pattern: a regular expression for a `layer`, whose one group is the layer's index.
        landmarks: keys within a layer without which it is no transformer layer.
    """

    linears: tuple[str, str]
    obsolete: tuple[str, ...] = ()
    layer_pattern: str = r"\w+\.layers\.(\d+)\."
    landmarks: tuple[str, ...] = ()

    def dense_options(self, settings: dict[str, Any], biased: bool) -> dict[str, Any]:
        """Describe the dense feed-forward. Refuse one that an expert cannot equal.

        Args:
            settings: the dense model's.
            biased: whether its linear layers have biases.

        Returns:
            `activation` if it is known, and the host's defaults of any other options, by path.
        """

    def moe_tensors(self, layer: str, state: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Give an MoE layer's tensors the host's keys.

        Args:
            layer: where it goes.
            state: under the keys of `MoE.state_dict()`.

        Returns:
            The same tensors under the host's keys.
        """

    def moe_settings(
        self, settings: dict[str, Any], configs: Mapping[str, MoEConfig | None]
    ) -> dict[str, Any]:
        """Describe the upcycled model.

        Args:
            settings: the dense model's.
            configs: for every layer, its MoE layer's config, or None if it stays dense.

        Returns:
            The new model's settings.
        """


class Format(Protocol):
    """A kind of checkpoint. Subclass it, set `name`, and define `locate` and `read`.

    Define `write` too, and it becomes a target of `convert`. All else has a default.

    Attributes:
        name: what `--to` and error messages call it.
        host: the `Weights.host` of the models that it can hold; None for any.
        suffix: the ending of a target's name that selects it when `--to` is not given. A built-in
            format keeps its own, and the one with "" takes every other name.
        takes_options: whether `read` needs the user to give the layers' options.
        folder_entries: what `write` puts into a target folder. `--overwrite` replaces no folder
            that holds anything else.
        optional_entries: what it puts there for some models only. `--overwrite` replaces these
            only with new ones.
        upcycling: set by a host's own format, which is the one that is named like the host.
    """

    name: str
    host: str | None = None
    suffix: str | None = None
    takes_options: bool = False
    folder_entries: tuple[str, ...] = ()
    optional_entries: tuple[str, ...] = ()
    upcycling: Upcycling | None = None

    @abstractmethod
    def locate(self, path: Path) -> Path | None:
        """Recognise a checkpoint of this format, even a damaged one.

        Args:
            path: a file, a folder, or a name that does not exist and may stand for several files.

        Returns:
            The path to give to `read`, or None if this is not such a checkpoint.
        """

    @abstractmethod
    def read(self, path: Path, options: Options | None) -> Weights:
        """Open a checkpoint, without loading its tensors.

        Args:
            path: what `locate` returned.
            options: the layers' options by path, if `takes_options`. None when only inspecting.

        Returns:
            The model's weights.

        Raises:
            DamagedError: a file is missing, truncated or corrupt.
        """

    def write(self, weights: Weights, path: Path) -> None:
        """Write a model. Read one tensor at a time, so that any size fits in memory.

        Args:
            weights: a model of `host`.
            path: the file or folder to create. The caller renames it to the target afterwards.
        """
        raise ConfigError(f"{self.name} checkpoints can only be read")

    def check_target(self, target: Path) -> None:
        """Raise `ConfigError` for a name under which `locate` would not recognise the result.

        Args:
            target: the name that the user gave.
        """
        return

    def needs_flags(self, weights: Weights) -> bool:
        """Decide whether a conversion to this format reports the host's flags.

        Args:
            weights: what was written.

        Returns:
            Whether the host needs flags to build the model.
        """
        return False

    def is_part(self, source: Path, file: Path) -> bool:
        """Recognise the other files of a checkpoint, so that no conversion overwrites one.

        Args:
            source: what `locate` returned.
            file: an existing file in the same folder.

        Returns:
            Whether it belongs to `source`.
        """
        return False

    def is_whole_folder(self, folder: Path) -> bool:
        """Claim a folder, although a trainer has left another format's files in it too.

        Args:
            folder: any path.

        Returns:
            Whether it is for certain one checkpoint of this format.
        """
        return False

    def architecture(self, weights: Weights) -> dict[str, Any]:
        """Tell models apart whose tensors are alike. `average` asks the host's own format.

        Args:
            weights: a model of `host`.

        Returns:
            The settings that change what it computes, and that no shape or stamp shows.
        """
        return {}

    def latest_in(self, folder: Path) -> Path | None:
        """Find the checkpoint that a run would resume from.

        Args:
            folder: an existing folder.

        Returns:
            Its path, even if that is missing. None if the folder holds no run of this format.
        """
        return None

    def series(self, path: Path) -> list[Path] | None:
        """List the checkpoints to go back to when one is damaged.

        Args:
            path: the damaged one.

        Returns:
            Those of the same run, newest first. None if it belongs to no run.
        """
        return None

    def how_to_resume(self, damaged: Path, whole: Path) -> str:
        """Say how a run goes back to an earlier checkpoint.

        Args:
            damaged: the one that it would resume from.
            whole: the newest of `series` that is whole.

        Returns:
            The remedy, for an error message.
        """
        return f"give it in place of {damaged.name}"
