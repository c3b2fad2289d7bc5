"""fairseq as the host of a recipe. It loads fairseq only where it must."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_fairseq.recipe.commands import ChecksCommands
from moe_fairseq.recipe.train_command import data_word, folder_of, parts_of, train_command
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus, Pair, Tokens
from moe_recipes.data.languages import Part
from moe_recipes.data.prepared import describe
from moe_recipes.hosts import (
    Footprint,
    Host,
    LanguageModel,
    Translator,
    Weight,
    rows_for,
)
from moe_recipes.hosts.matrices import matrices_of
from moe_recipes.installing import install_command
from moe_recipes.recipe.conflicts import require_values
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import BLEND_FOLDER, PRETRAINING_KEYS, TRANSLATION_KEYS, Recipe

_SPECIAL_SYMBOLS = 4
_LONGEST_WORD = 2**17 - 1  # bytes of a command line's, in Linux
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model.kv_heads": (None,),
    "model.head_dim": (None,),
    "model.qk_norm": (False,),
    "model.activation": ("gelu", "relu"),
    "model.norm": ("layer",),
    "model.norm_epsilon": (None,),
    "model.rope_base": (None,),
    "train.shard_optimizer": (False,),
}


# fairseq hands every flag to Hydra and OmegaConf, and escapes nothing but a quote.
_NOT_PLAIN_TEXT = {
    r"\$\{": "would take ${...} for a reference to another setting. If your shell is to fill it "
    "in, give it on the command line, in double quotes; else write it otherwise",
    r"\\('|\Z)": "cannot read a backslash before a quote or at the end: leave it out",
    r"\A\?\?\?\Z": "would take ??? for a missing value: write it otherwise",
}


def _require_plain(key: str, text: str) -> None:
    for pattern, fault in _NOT_PLAIN_TEXT.items():
        if re.search(pattern, text):
            raise ConfigError(f"{key}={text} is not allowed: fairseq's OmegaConf {fault}")


def _plain_path(key: str, path: Path) -> Path:
    _require_plain(key, str(path))
    if ":" in str(path):
        raise ConfigError(
            f"{key}={path} is not allowed: fairseq splits a path at ':', so rename it"
        )
    return path


def _files_in(data: Path) -> Path:
    """A blend's dictionary is that of any of its corpora."""
    if (made := describe(data)).blend:
        return _files_in(data / BLEND_FOLDER / next(iter(made.blend)))
    return _plain_path("the data's folder", Path(made.binarized or data))


def _step_of(checkpoint: Path) -> int:
    from moe_layers.checkpoint.files import torch_save
    from moe_layers.convert.finding import explaining_damage
    from moe_layers.convert.formats.fairseq import FairseqFormat, step_in

    with explaining_damage(FairseqFormat(), checkpoint):
        return step_in(torch_save.read(checkpoint)) or 0


class FairseqHost(ChecksCommands, Host):
    """`host: fairseq`. `Host` documents the methods."""

    needs = ("fairseq", "bitarray", "hydra", "omegaconf", "regex", "sacrebleu")
    distributions = ("fairseq",)
    checkpoint_format = "fairseq"
    keeps_scores = False  # it ends in torch's scaled_dot_product_attention
    optional_keys = (*TRANSLATION_KEYS, *PRETRAINING_KEYS)

    def install_command(self) -> str:
        return install_command("fairseq", ["fairseq==0.12.2"])  # its own pins cannot be resolved

    def vocab_size(self, recipe: Recipe, corpus: Corpus) -> int:
        if any(one.recipe.data.binarized for one in recipe.corpora):
            return self._vocab_size_of_blend(recipe, corpus)
        if not recipe.data.binarized:
            return rows_for(recipe, corpus, _SPECIAL_SYMBOLS + len(recipe.data.languages.names))
        dictionary = next(file for file in self.binarized_files(recipe) if file.suffix == ".txt")
        size = len(dictionary.read_bytes().splitlines()) + _SPECIAL_SYMBOLS
        if recipe.model.vocab_size not in (None, size):
            raise ConfigError(
                f"model.vocab_size={recipe.model.vocab_size} is not allowed: "
                f"{dictionary} makes it {size}, so use null"
            )
        return size

    def _vocab_size_of_blend(self, recipe: Recipe, corpus: Corpus) -> int:
        from moe_fairseq.recipe import datasets

        known: dict[tuple[str, ...], str] = {}
        for name, _, own in recipe.corpora:
            size = self.vocab_size(own, corpus)
            is_own = own.data.binarized
            symbols = (
                datasets.symbols_in(folder_of(own)) if is_own else datasets.numbers(size).symbols
            )
            known.setdefault(tuple(symbols), name)
            if len(known) > 1:
                raise ConfigError(
                    f"data.blend: {' and '.join(known.values())} have different dictionaries: "
                    "give all corpora as text, or preprocess all with one --srcdict"
                )
        return size

    def write_text(self, runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
        from moe_fairseq.recipe import datasets

        datasets.write_text(runs, prefix, vocab_size)

    def write_pairs(self, pairs: Iterable[Pair], prefix: Path, vocab_size: int) -> None:
        from moe_fairseq.recipe import datasets

        datasets.write_pairs(pairs, prefix, vocab_size)

    def write_languages(
        self, parts: Iterable[Part], folder: Path, languages: Sequence[str], vocab_size: int
    ) -> None:
        from moe_fairseq.recipe import datasets

        datasets.write_languages(parts, folder, len(languages), vocab_size)

    def binarized_files(self, recipe: Recipe) -> list[Path]:
        folder, side = expand_home(recipe.data.binarized or ""), ".*" * recipe.translates
        files = []
        for name in ("dict{}.txt", "train{}.idx", "train{}.bin", "valid{}.idx", "valid{}.bin"):
            found = sorted(folder.glob(name.format(side)))
            if len(found) != 1 + recipe.translates or not all(map(os.path.getsize, found)):
                raise ConfigError(
                    f"data.binarized={folder} must hold {'two' if side else 'one'} "
                    f"{name.format(side)} with content: give the --destdir of a fairseq-preprocess "
                    "with --trainpref, --validpref and "
                    + ("two languages" if side else "--only-source")
                )
            files += found
        dictionaries = {file.read_bytes() for file in files if file.suffix == ".txt"}
        if len(dictionaries) > 1 and recipe.model.tie_embeddings is not False:
            raise ConfigError(
                f"data.binarized={folder} has a dictionary for each language: "
                "set model.tie_embeddings=false, or preprocess with --joined-dictionary"
            )
        return files

    def training_tokens(self, recipe: Recipe) -> int:
        from moe_fairseq.recipe import datasets

        tokens, length = (
            datasets.count_tokens(folder_of(recipe) / "train"),
            recipe.data.sequence_length,
        )
        if tokens < length:
            raise ConfigError(
                f"data.blend: {recipe.corpus_name} has {tokens} tokens, fewer than "
                f"data.sequence_length ({length}): leave it out, or give it more text"
            )
        return tokens - tokens % length  # an epoch has only whole sequences

    def saved_step(self, recipe: Recipe) -> int:
        if not any(recipe.checkpoints.glob("checkpoint*.pt")):
            return 0
        return _step_of(recipe.checkpoints / "checkpoint_last.pt")

    def best_checkpoint(self, recipe: Recipe) -> tuple[Path, int]:
        if not (best := recipe.checkpoints / "checkpoint_best.pt").exists():
            raise ConfigError(f"{best} does not exist, as no save was validated: leave --best out")
        return best, _step_of(best)

    def rehearse(self, recipe: Recipe, command: list[str], vocab_size: int) -> None:
        from moe_fairseq.recipe.checking import dry_run

        dry_run.rehearse(command[1:], recipe.parallel.ranks)

    def open_model(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None = None
    ) -> LanguageModel:
        from moe_fairseq.recipe import trained

        return trained.open_model(checkpoint, data and _files_in(data))

    def open_model_in_bf16(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None
    ) -> LanguageModel:
        model = self.open_model(checkpoint, data, recipe)
        model.module.bfloat16()
        return model

    def held_out(self, data: Path) -> Iterable[Tokens]:
        from moe_fairseq.recipe import datasets

        return datasets.read_text(_files_in(data) / "valid")

    def open_translator(self, checkpoint: Path, data: Path) -> Translator:
        from moe_fairseq.recipe import translating

        return translating.open_translator(_plain_path("out", checkpoint), _files_in(data))

    def open_translators(self, checkpoint: Path, data: Path) -> Mapping[str, Translator]:
        from moe_fairseq.recipe import translating

        return translating.open_translators(checkpoint, _files_in(data))

    def weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        from moe_fairseq.recipe.sizes import weights_of

        return weights_of(self.command(recipe, "cpu", vocab_size)[1:], vocab_size)

    def approximate_weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        return matrices_of(recipe, vocab_size, tied=recipe.translates, learns_positions=False)

    def footprint(self, recipe: Recipe) -> Footprint:
        # In half precision the optimizer has an fp32 weight and gradient beside Adam's moments.
        return Footprint(8, 8, 4) if recipe.train.precision == "fp32" else Footprint(4, 16, 2)

    def patches(self) -> list[str]:
        from moe_fairseq import compat

        return compat.PATCHES.enabled()

    def check(self, recipe: Recipe) -> None:
        parallel = recipe.parallel
        require_values(recipe, _SUPPORTED)
        _plain_path("out", recipe.folder)
        for part in (part for part in parts_of(recipe) if part.data.binarized):
            _plain_path("data.binarized", folder_of(part))
            if part.data.valid:
                raise ConfigError("data.valid is not allowed: data.binarized holds fairseq's own")
        if recipe.data.blend and recipe.train.max_tokens:
            raise ConfigError(
                "train.max_tokens cannot be used with data.blend, which counts whole sequences: "
                "set it to null, and use train.micro_batch"
            )
        if len(os.fsencode(data_word(recipe))) > _LONGEST_WORD:
            raise ConfigError(
                "data.blend has more folders than fairseq's command line can name: "
                "use fewer corpora, or shorter paths"
            )
        _require_plain("train.wandb", recipe.train.wandb or "")
        _require_plain("train.init_from", recipe.train.init_from or "")
        for word in recipe.host_args:
            _require_plain("host_args", word.partition("=")[2] if word.startswith("--") else word)
        if recipe.data.binarized and recipe.train.eval_bleu:
            raise ConfigError(
                "train.eval_bleu cannot decode data.binarized: set it to null, and give fairseq's "
                "--eval-bleu and --eval-bleu-remove-bpe in host_args"
            )
        if parallel.pipeline > 1:
            raise ConfigError(f"parallel.pipeline={parallel.pipeline} needs host=megatron: use 1")
        if parallel.expert_tensor not in (None, parallel.tensor):
            raise ConfigError(
                f"parallel.expert_tensor={parallel.expert_tensor} is not allowed in fairseq, where "
                f"parallel.tensor ({parallel.tensor}) splits the experts alone: set that instead"
            )
        if parallel.tensor > 1 and recipe.moe is None:
            raise ConfigError("parallel.tensor splits only experts in fairseq: use 1 with moe=null")

    def gradient_flags(self, folder: Path) -> list[str]:
        return ["--moe-gradients-dir", str(folder), "--no-save", "--disable-validation"]

    def command(self, recipe: Recipe, device: str, vocab_size: int) -> list[str]:
        return train_command(recipe, device, vocab_size)
