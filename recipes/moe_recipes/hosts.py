"""What a host must do for recipes. It registers under the entry point group `moe_layers.hosts`.

The entry point's module is run alone, without its package, and must import the host only inside
its methods. So a bad recipe is refused before seconds have gone into imports.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moe_layers.attention.settings import FLAGS
from moe_layers.monitoring.installing import install_command
from moe_layers.options import ConfigError, as_text, flatten, suggest
from moe_recipes.recipe.schema import Recipe

if TYPE_CHECKING:
    from moe_recipes.data.corpus import Corpus, Pair, Tokens

_GROUP = "moe_layers.hosts"


class LanguageModel(NamedTuple):
    module: Any  # in evaluation mode and fp32: tokens [batch, length] -> logits
    vocab_size: int
    max_length: int
    traceable: Callable[[], AbstractContextManager[Any]]  # within it, the module can be exported
    symbols: Sequence[str] | None = None  # the host's dictionary, if it numbers tokens its own way


class Scored(NamedTuple):
    loss: float  # summed over the tokens, in nats
    tokens: int
    translations: Sequence[tuple[list[int], list[int]]] = ()  # each with its reference


class Translator(NamedTuple):
    source_symbols: Sequence[str]
    symbols: Sequence[str]
    translate: Callable[[list[int]], list[int]]
    score: Callable[[Path], Scored]  # on the held-out pairs; the host's output goes in the folder


class Weight(NamedTuple):
    size: int
    layer: int | None  # from 0; None outside the layers
    split_by: str | None  # "expert", "tensor", or None if each rank of its stage has all of it
    last_stage: bool = False  # outside the layers: whether it follows them
    tied: bool = False  # whether the last stage has a copy


class Footprint(NamedTuple):
    """Bytes for each parameter."""

    always: int  # the weight and its gradient
    optimizer: int  # `train.shard_optimizer` shares these out
    reduced: int  # what travels when ranks add up gradients


class Host(ABC):
    needs: tuple[str, ...] = ()  # modules
    splits_sequences = False  # whether tensor ranks share out the tokens and the dense layers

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
    def vocab_size(self, recipe: Recipe, corpus: Corpus) -> int:
        """The rows of the embedding."""

    @abstractmethod
    def write_text(self, runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
        """Store one stream of tokens in the host's own format."""

    def write_pairs(self, pairs: Iterable[Pair], prefix: Path, vocab_size: int) -> None:
        raise ConfigError(f"{type(self).__name__} cannot translate")

    @abstractmethod
    def binarized_files(self, recipe: Recipe) -> list[Path]:
        """The files of `data.binarized`. Refuses it if one is missing."""

    @abstractmethod
    def saved_step(self, recipe: Recipe) -> int:
        """The step that the run would resume from, or 0."""

    @abstractmethod
    def command(self, recipe: Recipe, device: str, vocab_size: int) -> list[str]:
        """What each rank runs. It keeps a `StepLog` and heeds `recipe.stop_file`.

        `device` is cpu or cuda.
        """

    @abstractmethod
    def weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        """Of the host's real model for one process, built on the meta device."""

    @abstractmethod
    def footprint(self, recipe: Recipe) -> Footprint: ...

    @abstractmethod
    def cures(self) -> list[str]:
        """Import the host as training does. Returns the names of the cures that it got."""

    @abstractmethod
    def open_model(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None = None
    ) -> LanguageModel:
        """`data` is a folder of prepared data, and `recipe` the run's, if they are known."""

    @abstractmethod
    def held_out(self, data: Path) -> Iterable[Tokens]:
        """A language model's held-out tokens, as the model numbers them."""

    def open_translator(self, checkpoint: Path, data: Path) -> Translator:
        raise ConfigError(f"{type(self).__name__} cannot translate")

    def own_layer(self, layer: Any) -> Any:
        """For `moe-layers bench`: the host's MoE layer with `layer`'s weights, and a call of it."""
        raise ConfigError(f"{type(self).__name__} has no MoE layer of its own")


def host_names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def find_host(name: str, installed: bool = True) -> Host:
    """Unless `installed`, a host that is absent will do: it can still check a recipe."""
    hosts = entry_points(group=_GROUP)
    if name not in hosts.names:
        cure = suggest(name, hosts.names) if hosts else "install moe-layers, as `make setup` does"
        raise ConfigError(f"host={name!r} is not known: {cure}")
    entry = hosts[name]
    package = find_spec(entry.module.rpartition(".")[0] or entry.module)
    spec = PathFinder.find_spec(
        entry.module, package.submodule_search_locations if package else None
    )
    if spec is None or spec.loader is None:
        raise ConfigError(f"host={name!r} has no module {entry.module}: install it again")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    host: Host = getattr(module, entry.attr)()
    for needed in host.needs if installed else ():
        if not find_spec(needed):
            raise ConfigError(
                f"host={name} needs the module {needed}. Install it with:\n"
                f"  {install_command(name)}"
            )
    return host


def rows_for(recipe: Recipe, corpus: Corpus, reserved: int = 0) -> int:
    if recipe.model.vocab_size and not corpus.is_read:
        return recipe.model.vocab_size
    needed = corpus.tokenizer.size + reserved
    if (recipe.model.vocab_size or needed) < needed:
        raise ConfigError(
            f"model.vocab_size={recipe.model.vocab_size} is too small for the tokenizer: "
            f"use at least {needed}, or null"
        )
    return recipe.model.vocab_size or needed


def attention_flags(recipe: Recipe) -> dict[str, str]:
    """They are the same in every host."""
    values = flatten(recipe.attention) if recipe.attention else {}
    return {FLAGS[path]: as_text(value) for path, value in values.items() if value is not None}


def word_for(path: Path) -> str:
    """A path that no command can take for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def words(settings: dict[str, Any]) -> list[str]:
    """Flags as command-line words. True is a bare switch; False and None are left out."""
    found = []
    for flag, value in settings.items():
        if value is True:
            found.append(flag)
        elif value is not None and value is not False:
            found += [flag, word_for(value) if isinstance(value, Path) else str(value)]
    return found
