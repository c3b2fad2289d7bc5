"""What a host must do for recipes. It registers under the entry point group `moe_layers.hosts`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

from moe_layers.attention.settings import FLAGS
from moe_layers.options import ConfigError, as_text, flatten, suggest
from moe_recipes.schema import Recipe
from moe_recipes.text import Corpus


class LanguageModel(NamedTuple):
    module: Any  # in evaluation mode and fp32: tokens [batch, length] -> logits
    vocab_size: int
    max_length: int
    traceable: Callable[[], AbstractContextManager[Any]]  # within it, the module can be exported


class Host(ABC):
    @abstractmethod
    def check(self, recipe: Recipe) -> None:
        """Refuse what this host cannot run."""

    def depends_on_layout(self, recipe: Recipe) -> dict[str, str]:
        """Keys whose results depend on the layout by nature in this host, with the reason."""
        return {}

    @abstractmethod
    def gradient_flags(self, folder: Path) -> list[str]:
        """Make the command store raw gradients with `save_pieces`, and no checkpoint."""

    @abstractmethod
    def write_data(self, corpus: Corpus, folder: Path) -> None:
        """Store the corpus in the host's own format."""

    @abstractmethod
    def saved_step(self, recipe: Recipe) -> int:
        """The step that the run would resume from, or 0."""

    @abstractmethod
    def command(self, recipe: Recipe, device: str) -> list[str]:
        """What each rank runs to train, and to write `recipe.metrics`. `device` is cpu or cuda."""

    def open_model(self, checkpoint: Path, data: Path | None) -> LanguageModel:
        """`data` is the folder that `write_data` filled, or one like it, if that is known."""
        raise ConfigError(f"{type(self).__name__} cannot open a trained model")

    def own_layer(self, layer: Any) -> Any:
        """For `moe-layers bench`: the host's MoE layer with `layer`'s weights, and a call of it."""
        raise ConfigError(f"{type(self).__name__} has no MoE layer of its own")


def find_host(name: str) -> Host:
    hosts = entry_points(group="moe_layers.hosts")
    if name not in hosts.names:
        cure = suggest(name, hosts.names) if hosts else "install moe-layers, as `make setup` does"
        raise ConfigError(f"host={name!r} is not known: {cure}")
    try:
        host: Host = hosts[name].load()()
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"host={name!r} needs the module {error.name}: run `make setup`, "
            f"or see the README on installing moe-layers[{name}]"
        ) from None
    return host


def attention_flags(recipe: Recipe) -> dict[str, str]:
    """They are the same in every host."""
    values = flatten(recipe.attention) if recipe.attention else {}
    return {FLAGS[path]: as_text(value) for path, value in values.items() if value is not None}


def words(settings: dict[str, Any]) -> list[str]:
    """Flags as command-line words. True is a bare switch; False and None are left out."""
    found = []
    for flag, value in settings.items():
        if value is not None and value is not False:
            found += [flag] if value is True else [flag, str(value)]
    return found
