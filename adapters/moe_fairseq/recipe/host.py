"""Turns a recipe into a `fairseq-train` command. It loads fairseq only where it must."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_fairseq.recipe.commands import ChecksCommands
from moe_layers.options import ConfigError, as_text
from moe_recipes.data.corpus import Corpus, Pair, Tokens
from moe_recipes.data.languages import Part
from moe_recipes.data.prepared import describe
from moe_recipes.hosts import (
    Footprint,
    Host,
    LanguageModel,
    Translator,
    Weight,
    attention_flags,
    rows_for,
    word_for,
    words,
)
from moe_recipes.hosts.flops import flops_per_token
from moe_recipes.hosts.matrices import matrices_of
from moe_recipes.installing import install_command
from moe_recipes.recipe.conflicts import require_values
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import BLEND_FOLDER, PRETRAINING_KEYS, TRANSLATION_KEYS, Recipe

BEAM = 4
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


def _parts(recipe: Recipe) -> list[Recipe]:
    """A recipe for each corpus."""
    return [corpus.recipe for corpus in recipe.corpora] or [recipe]


def _folder_of(recipe: Recipe) -> Path:
    return expand_home(recipe.data.binarized) if recipe.data.binarized else recipe.prepared


def _data_word(recipe: Recipe) -> str:
    return os.pathsep.join(word_for(_folder_of(part)) for part in _parts(recipe))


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
                datasets.symbols_in(_folder_of(own)) if is_own else datasets.numbers(size).symbols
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
            datasets.count_tokens(_folder_of(recipe) / "train"),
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
        from moe_fairseq.recipe import dry_run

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
        for part in (part for part in _parts(recipe) if part.data.binarized):
            _plain_path("data.binarized", _folder_of(part))
            if part.data.valid:
                raise ConfigError("data.valid is not allowed: data.binarized holds fairseq's own")
        if recipe.data.blend and recipe.train.max_tokens:
            raise ConfigError(
                "train.max_tokens cannot be used with data.blend, which counts whole sequences: "
                "set it to null, and use train.micro_batch"
            )
        if len(os.fsencode(_data_word(recipe))) > _LONGEST_WORD:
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
        from moe_layers.convert import finding

        train, parallel = recipe.train, recipe.parallel
        starts = train.init_from and not any(recipe.checkpoints.glob("checkpoint*.pt"))
        settings: dict[str, Any] = {
            "--user-dir": Path(__file__).parents[1],
            **_model_settings(recipe),
            **_moe_settings(recipe),
            **attention_flags(recipe),
            **_language_settings(recipe),
            **_bleu_settings(recipe),
            **_corpus_settings(recipe),
            "--batch-size": None if train.max_tokens else train.micro_batch,
            "--max-tokens": train.max_tokens,
            "--required-batch-size-multiple": 1,
            "--update-freq": train.micro_batches // parallel.data_size,
            "--num-workers": 0,
            "--data-buffer-size": 0,
            "--optimizer": "adam",
            "--adam-betas": f"({train.adam_beta1},{train.adam_beta2})",
            "--weight-decay": train.weight_decay,
            "--clip-norm": train.clip_norm,
            "--lr": train.lr,
            **_schedule_settings(recipe),
            "--max-update": train.last_step,
            "--seed": train.seed,
            "--cpu": device == "cpu",
            "--bf16": train.precision == "bf16",
            "--fp16": train.precision == "fp16",
            "--distributed-world-size": parallel.ranks,
            "--distributed-backend": "gloo" if device == "cpu" and parallel.ranks > 1 else None,
            # pytorch_ddp regroups its buckets after a first step, so a resume would
            # round otherwise.
            "--ddp-backend": "legacy_ddp" if parallel.ranks > 1 else None,
            "--moe-expert-parallel-size": parallel.expert if parallel.expert > 1 else None,
            "--moe-tensor-parallel-size": parallel.tensor if parallel.tensor > 1 else None,
            "--save-dir": recipe.checkpoints,
            "--finetune-from-model": finding.find(str(train.init_from)).path if starts else None,
            "--save-interval-updates": train.save_every,
            **_validation_settings(recipe),
            "--no-epoch-checkpoints": True,
            # Epochs of a short text would otherwise each end in a validation and a save.
            "--save-interval": 10**9,
            "--validate-interval": 10**9,
            "--log-format": "simple",
            "--log-interval": 10,
            "--tensorboard-logdir": recipe.tensorboard,
            "--wandb-project": train.wandb,
            "--moe-wandb-dir": recipe.folder if train.wandb else None,
            "--moe-flops-per-token": flops_per_token(recipe, vocab_size),
            "--moe-metrics-file": recipe.metrics,
            "--moe-stop-file": recipe.stop_file,
        }
        return ["fairseq-train", _data_word(recipe), *words(settings), *recipe.host_args]


def _schedule_settings(recipe: Recipe) -> dict[str, Any]:
    train = recipe.train
    name, own = (
        "polynomial_decay",
        {"--total-num-update": train.steps, "--end-learning-rate": train.final_lr},
    )
    # fairseq's cosine refuses a curve that has no room to fall, which is then a line too.
    if (
        train.schedule == "cosine"
        and train.final_lr < train.lr
        and train.warmup_steps < train.steps
    ):
        name, own = "cosine", {"--warmup-init-lr": 0, "--min-lr": train.final_lr}
        own["--lr-period-updates"] = train.steps - train.warmup_steps
    elif train.schedule == "wsd":
        name, own = "moe_wsd", own | {"--decay-updates": train.wsd_decay_steps}
    elif train.schedule == "inverse_sqrt":
        floor = {"--min-lr": train.final_lr}
        name, own = ("moe_inverse_sqrt", floor) if train.final_lr else ("inverse_sqrt", {})
    return {"--lr-scheduler": name, "--warmup-updates": train.warmup_steps} | own


def _validation_settings(recipe: Recipe) -> dict[str, Any]:
    train, keep = recipe.train, recipe.train.keep_checkpoints
    needs_fairseqs = recipe.validates_by_bleu or recipe.data.languages.pairs or recipe.host_args
    return {
        "--keep-interval-updates": None if keep else 2,
        "--moe-keep-checkpoints": keep,
        "--moe-eval-every": train.eval_every,
        "--moe-total-steps": train.steps if keep or train.eval_every else None,
        "--disable-validation": bool(keep and not needs_fairseqs),  # it would score a save again
    }


def _corpus_settings(recipe: Recipe) -> dict[str, Any]:
    settings = {"--moe-blend": ",".join(f"{x.name}={x.weight}" for x in recipe.corpora) or None}
    if recipe.data.mask_documents:
        from moe_fairseq.recipe import datasets

        binarized = [_folder_of(part) for part in _parts(recipe) if part.data.binarized]
        ends = datasets.document_ends(recipe, binarized)
        settings["--document-ends"] = ",".join(map(str, ends))
    return settings


def _model_settings(recipe: Recipe) -> dict[str, Any]:
    model, length = recipe.model, recipe.data.sequence_length
    depths = {"encoder": model.encoder_layers, "decoder": model.layers}
    settings: dict[str, Any] = {
        "--task": "translation" if recipe.translates else "language_modeling",
        "--arch": "moe_transformer" if recipe.translates else "moe_transformer_lm",
    }
    for stack in filter(depths.get, depths):
        settings |= {
            f"--{stack}-layers": depths[stack],
            f"--{stack}-embed-dim": model.dim,
            f"--{stack}-ffn-embed-dim": model.ffn_dim,
            f"--{stack}-attention-heads": model.heads,
            f"--{stack}-normalize-before": True,
        }
        if recipe.moe and model.dense_layers:
            positions = ",".join(map(str, model.moe_positions(depths[stack])))
            settings[f"--{stack}-moe-layers"] = positions
    settings |= {
        "--decoder-output-dim": model.dim,
        "--activation-fn": model.activation,
        "--dropout": model.dropout,
        "--checkpoint-activations": recipe.train.recompute,
    }
    if recipe.translates:
        return settings | {
            "--share-all-embeddings": model.tie_embeddings is not False,
            "--max-source-positions": length,
            "--max-target-positions": length,
            "--skip-invalid-size-inputs-valid-test": True,
        }
    return settings | {
        "--decoder-input-dim": model.dim,
        "--share-decoder-input-output-embed": bool(model.tie_embeddings),
        "--tokens-per-sample": length,
    }


def _language_settings(recipe: Recipe) -> dict[str, Any]:
    if not (languages := recipe.data.languages).pairs:
        return {}
    return {
        "--task": "moe_translation_multi_simple_epoch",
        "--lang-pairs": ",".join(languages.directions),
        "--langs": ",".join(languages.names),
        "--fixed-dictionary": recipe.prepared / "dict.txt",
        "--encoder-langtok": {"source": "src", "target": "tgt"}.get(languages.encoder_tag),
        "--decoder-langtok": languages.decoder_tag,
        "--sampling-method": "temperature",
        "--sampling-temperature": languages.temperature,
    }


def _bleu_settings(recipe: Recipe) -> dict[str, Any]:
    if not recipe.validates_by_bleu:
        return {}
    # A path is not written as \u escapes, which fairseq's Hydra would read its own way.
    folder = json.dumps({"moe_tokenizer_dir": str(recipe.prepared)}, ensure_ascii=False)
    return {
        "--eval-bleu": True,
        "--eval-bleu-args": json.dumps({"beam": BEAM, "max_len_b": recipe.data.sequence_length}),
        "--eval-bleu-detok": "moe_token_numbers",
        "--eval-bleu-detok-args": folder,
        "--best-checkpoint-metric": "bleu",
        "--maximize-best-checkpoint-metric": True,
        # A save that falls on an epoch's end is not validated otherwise.
        "--validate-interval-updates": recipe.train.save_every,
    }


def _moe_settings(recipe: Recipe) -> dict[str, Any]:
    from moe_layers.convert.formats.fairseq import WITHOUT_FLAG, field_of

    smoothing = recipe.train.label_smoothing or None
    criterion = "label_smoothed_cross_entropy" if smoothing else "cross_entropy"
    if recipe.moe is None:
        return {"--criterion": criterion, "--label-smoothing": smoothing}
    return {
        "--moe-freq": None if recipe.model.dense_layers else recipe.model.moe_every,
        **{
            "--" + field_of(path).replace("_", "-"): as_text(value)
            for path, value in recipe.moe_options.items()
            if path not in WITHOUT_FLAG
        },
        "--criterion": f"moe_{criterion}",
        "--label-smoothing": smoothing,
        "--moe-gate-loss-wt": recipe.moe.losses.balance,
        "--moe-gate-loss-combine-method": "sum",
    }
