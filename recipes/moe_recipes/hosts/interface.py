"""`Host`: all that the `moe-layers` command knows about a training framework."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.hosts.commands import Command, Verdict
from moe_recipes.recipe.schema import Recipe

if TYPE_CHECKING:
    from moe_recipes.data.corpus import Corpus, Pair, Tokens
    from moe_recipes.data.languages import Part


class LanguageModel(NamedTuple):
    """A trained language model, as `eval`, `generate` and `export` use it.

    Attributes:
        module: in evaluation mode: tokens [batch, length] -> [batch, length, vocab_size].
        vocab_size: the number of logits.
        max_length: the most tokens that it takes at once.
        traceable: The context in which `torch.export` can trace the module.
        symbols: the host's dictionary, if it numbers tokens its own way.
        decoder: for `generate`, if the host has a KV cache. Given the most tokens that a sequence
            will have, it returns a function with an empty cache. That maps the whole sequence so
            far, [1, length], longer at each call, to the next token's logits [1, vocab_size].
        before_text: the ids that `Host.held_out` puts first, and so `eval` does before any text.
    """

    module: Any
    vocab_size: int
    max_length: int
    traceable: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    symbols: Sequence[str] | None = None
    decoder: Callable[[int], Callable[[Any], Any]] | None = None
    before_text: Sequence[int] = ()


class Scored(NamedTuple):
    """A model's result on the held-out data.

    Attributes:
        loss: cross-entropy in nats, summed over the tokens.
        tokens: how many were scored.
        translations: pairs of hypothesis and reference.
    """

    loss: float
    tokens: int
    translations: Sequence[tuple[list[int], list[int]]] = ()


class Translator(NamedTuple):
    """A trained translation model. Its tokens are indices into the two dictionaries.

    Attributes:
        source_symbols: the source's dictionary.
        symbols: the target's dictionary.
        translate: from a source's tokens to a translation's.
        score: scores the held-out pairs; the host's output goes in the folder that it is given.
    """

    source_symbols: Sequence[str]
    symbols: Sequence[str]
    translate: Callable[[list[int]], list[int]]
    score: Callable[[Path], Scored]


class Weight(NamedTuple):
    """One parameter tensor, and which ranks hold it.

    Attributes:
        size: its number of elements.
        layer: from 0; None outside the layers. Those of multi-token prediction come last.
        split_by: "expert", "tensor", or None if each rank of its stage has all of it.
        last_stage: outside the layers: whether it is on the last pipeline stage.
        tied: whether the last pipeline stage has a copy.
    """

    size: int
    layer: int | None
    split_by: str | None
    last_stage: bool = False
    tied: bool = False


class Footprint(NamedTuple):
    """Bytes for each parameter.

    Attributes:
        always: the weight and its gradient.
        optimizer: the optimizer's state, which `train.shard_optimizer` shards.
        reduced: the gradient as it is all-reduced.
    """

    always: int
    optimizer: int
    reduced: int


class Host(ABC):
    """A training framework, registered in the entry point group `moe_layers.hosts`.

    The abstract methods give `prepare`, `train`, `eval` and `generate`. Each other feature is
    refused by name until its method is overridden.

    The entry point's module is run without its parent package. Import the framework inside the
    methods, so that a bad recipe is refused before seconds have gone into imports.

    Attributes:
        needs: the modules that must be installed.
        distributions: the packages whose versions `doctor` shows.
        checkpoint_format: the name of its checkpoints' format in `moe_layers.convert`. With it,
            commands find the host of a checkpoint that lies outside any run.
        splits_sequences: whether tensor parallelism splits the dense layers and the sequence too.
        keeps_scores: whether its own attention keeps every score for backward.
        keeps_mask: if not, whether it keeps a causal mask of length x length.
        keeps_documents: whether `write_text` is told where documents end. Its training must then
            go on into the next epoch within a step, because a short corpus is not repeated.
        data_caches: folders that it derives inside the prepared data. They have no checksums, so
            each start removes them.
        optional_keys: which of the keys for latent attention, multi-token prediction, virtual
            pipelines, languages, token batching, pretrained models and pre-training (schedules,
            blends, validation and the like) it honours. The others are refused before `check`.
    """

    needs: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    checkpoint_format: str | None = None
    splits_sequences = False
    keeps_scores = True
    keeps_mask = True
    keeps_documents = False
    data_caches: tuple[str, ...] = ()
    optional_keys: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for defined, alias in (("patches", "cures"), ("cures", "patches")):
            if defined in vars(cls) and alias not in vars(cls):
                setattr(cls, alias, vars(cls)[defined])

    # prepare and train

    @abstractmethod
    def check(self, recipe: Recipe) -> None:
        """Raise `ConfigError` for each key that this host cannot honour.

        `moe_recipes.recipe.conflicts` has helpers for it.
        """

    def vocab_size(self, recipe: Recipe, corpus: Corpus) -> int:
        """Return the number of rows of the embedding, for this `recipe` and its `corpus`."""
        return rows_for(recipe, corpus)

    @abstractmethod
    def write_text(self, runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
        """Store one split of the corpus in the host's own format.

        Args:
            runs: consecutive parts of one stream of tokens, each a 1-D integer array. With
                `keeps_documents`, an empty one ends a document.
            prefix: `FOLDER/train` or `FOLDER/valid`. Write plain files into that folder, which
                then becomes `recipe.prepared`.
            vocab_size: what `vocab_size` returned.
        """

    def write_pairs(self, pairs: Iterable[Pair], prefix: Path, vocab_size: int) -> None:
        """Store one split of a translation corpus.

        Args:
            pairs: each holds a source's and a target's tokens.
            prefix: as for `write_text`.
            vocab_size: as for `write_text`.
        """
        raise self._lacks("cannot translate", "write_pairs")

    def write_languages(
        self, parts: Iterable[Part], folder: Path, languages: Sequence[str], vocab_size: int
    ) -> None:
        """Store a corpus of `data.languages`.

        Args:
            parts: each split of each pair. Exhaust one before taking the next.
            folder: becomes `recipe.prepared`.
            languages: those that need a tag, in order.
            vocab_size: what `vocab_size` returned, which must count the tags.
        """
        raise self._lacks("cannot read data.languages", "write_languages")

    def binarized_files(self, recipe: Recipe) -> list[Path]:
        """Return the files of `recipe.data.binarized`. Raise `ConfigError` if one is missing."""
        raise self._lacks("cannot read data.binarized", "binarized_files")

    def training_tokens(self, recipe: Recipe) -> int:
        """Return the tokens in one epoch of a corpus of `data.blend`, once that is prepared.

        Args:
            recipe: that of a `Blended`. Its data is in `recipe.prepared`, or is binarised.
        """
        raise self._lacks("cannot read data.blend", "training_tokens")

    @abstractmethod
    def saved_step(self, recipe: Recipe) -> int:
        """Return the step of the checkpoint that the run of `recipe` would resume from, or 0."""

    @abstractmethod
    def command(self, recipe: Recipe, device: str, vocab_size: int) -> list[str]:
        """Return the command that each rank runs; torchrun is added for several ranks.

        It must resume from `recipe.checkpoints`, write each step to a `StepLog` at
        `recipe.metrics`, and save and exit at `recipe.train.last_step` or once `recipe.stop_file`
        exists.

        Args:
            recipe: a recipe that passed `check`.
            device: "cpu" or "cuda".
            vocab_size: what `vocab_size` returned.
        """

    def rehearse(self, recipe: Recipe, command: list[str], vocab_size: int) -> None:
        """For `--dry-run`: raise `ConfigError` if the host would refuse `command`. Write nothing.

        The default asks `check_command`, if the host has one.

        Args:
            recipe: a recipe that passed `check`.
            command: what `command` returned for it.
            vocab_size: what `vocab_size` returned.
        """
        if (start := self.find_arguments(command)) is not None:
            verdict = self.check_command(Command(command, dict(os.environ), []), start)
            if objections := [*verdict.refusals, *verdict.errors, *verdict.host]:
                raise ConfigError("\n".join(objections))

    # eval, generate and export

    def latest_checkpoint(self, recipe: Recipe) -> Path:
        """Return the newest checkpoint of `recipe`. The default knows the registered formats."""
        from moe_layers.convert.finding import find  # it loads torch

        return find(recipe.folder).path

    def best_checkpoint(self, recipe: Recipe) -> tuple[Path, int]:
        """Return the checkpoint of `recipe` that validated best, and its step."""
        raise self._lacks("keeps no best checkpoint", "best_checkpoint")

    @abstractmethod
    def open_model(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None = None
    ) -> LanguageModel:
        """Load a language model into this process, in fp32.

        Args:
            checkpoint: one checkpoint, as `latest_checkpoint` returns it.
            data: the folder of its prepared data, if that is known.
            recipe: the run's settings. None for a checkpoint that lies outside any run.
        """

    def open_model_in_bf16(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None
    ) -> LanguageModel:
        """As `open_model(checkpoint, data, recipe)`, for `--precision bf16`."""
        raise self._lacks("cannot use --precision bf16", "open_model_in_bf16")

    @abstractmethod
    def held_out(self, data: Path) -> Iterable[Tokens]:
        """Return the `valid` split in the folder `data`, as 1-D arrays of the model's token ids."""

    def open_translator(self, checkpoint: Path, data: Path) -> Translator:
        """Load a translation model. `checkpoint` and `data` are as for `open_model`."""
        raise self._lacks("cannot translate", "open_translator")

    def open_translators(self, checkpoint: Path, data: Path) -> Mapping[str, Translator]:
        """As `open_translator(checkpoint, data)`, for `data.languages`: by pair, such as "en-de".

        Any two of its languages make a pair. Only those that were trained can be scored.
        """
        raise self._lacks("cannot read data.languages", "open_translators")

    # verify

    def gradient_flags(self, folder: Path) -> list[str]:
        """Return the flags that make `command` dump each step's gradients, and save no checkpoint.

        The command gives `folder` to `save_pieces` and `RouteReplay` of `moe_layers.monitoring`.
        """
        raise self._lacks("cannot run `moe-layers verify`", "gradient_flags")

    def depends_on_layout(self, recipe: Recipe) -> dict[str, str]:
        """Return the keys of `recipe` that make results depend on the parallel layout here.

        Each maps to the reason. `verify` sets them to null.
        """
        return {}

    # plan

    def weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        """Return the parameters of the host's model for one process, built on the meta device.

        Args:
            recipe: what to build.
            vocab_size: the rows of the embedding.
        """
        raise self._lacks("cannot run `moe-layers plan`", "weights")

    def approximate_weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        """As `weights(recipe, vocab_size)`, for each run's check of memory. It may be quicker."""
        return self.weights(recipe, vocab_size)

    def footprint(self, recipe: Recipe) -> Footprint:
        """Return the bytes that each parameter costs at the recipe's precision."""
        raise self._lacks("cannot run `moe-layers plan`", "footprint")

    # check

    def find_arguments(self, words: Sequence[str]) -> int | None:
        """Return where the arguments of this host's training program begin in a command's `words`.

        None means that the command is not this host's. Every host is asked, so import nothing.
        """
        return None

    def check_command(self, command: Command, start: int) -> Verdict:
        """Judge a `command` whose arguments begin at `start`, without running any of it."""
        raise self._lacks("cannot run `moe-layers check`", "check_command")

    # doctor and bench

    def install_command(self) -> str | None:
        """Return the shell command that installs `needs`, if there is one."""
        return None

    def patches(self) -> list[str]:
        """Import the framework as training does; return the compatibility patches that it got."""
        return []

    cures = patches  # another name for it: a subclass may define either, and gets both

    def own_layer(self, layer: Any) -> Any:
        """Return the framework's stock MoE layer with the weights of `layer`, an `MoE`.

        Returns:
            The module, and a function that maps its input to its output tensor.
        """
        raise self._lacks("has no MoE layer of its own", "own_layer")

    def _lacks(self, what: str, method: str) -> ConfigError:
        return ConfigError(f"{type(self).__name__} {what}: use another host, or add `{method}`")


def rows_for(recipe: Recipe, corpus: Corpus, reserved: int = 0) -> int:
    """Return the embedding's rows: `model.vocab_size`, or else as many as the tokenizer needs.

    Args:
        recipe: is refused if its `model.vocab_size` is too small.
        corpus: has the tokenizer.
        reserved: the number of special symbols that the host adds.
    """
    if recipe.model.vocab_size and not corpus.is_read:
        return recipe.model.vocab_size
    needed = corpus.tokenizer_size + reserved
    if (recipe.model.vocab_size or needed) < needed:
        raise ConfigError(
            f"model.vocab_size={recipe.model.vocab_size} is too small for the tokenizer: "
            f"use at least {needed}, or null"
        )
    return recipe.model.vocab_size or needed
