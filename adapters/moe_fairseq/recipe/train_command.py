"""Turns a recipe into a `fairseq-train` command."""

import json
import os
from pathlib import Path
from typing import Any

from moe_layers.options import as_text
from moe_recipes.hosts import (
    attention_flags,
    word_for,
    words,
)
from moe_recipes.hosts.flops import flops_per_token
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe

BEAM = 4


def parts_of(recipe: Recipe) -> list[Recipe]:
    """A recipe for each corpus of `recipe`."""
    return [corpus.recipe for corpus in recipe.corpora] or [recipe]


def folder_of(recipe: Recipe) -> Path:
    """Where fairseq finds the data of `recipe`, which has one corpus."""
    return expand_home(recipe.data.binarized) if recipe.data.binarized else recipe.prepared


def data_word(recipe: Recipe) -> str:
    """The command's first argument: the folders of all corpora of `recipe`."""
    return os.pathsep.join(word_for(folder_of(part)) for part in parts_of(recipe))


def train_command(recipe: Recipe, device: str, vocab_size: int) -> list[str]:
    """`Host.command`: for `recipe` on this kind of `device`, with `vocab_size` embeddings."""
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
    return ["fairseq-train", data_word(recipe), *words(settings), *recipe.host_args]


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

        binarized = [folder_of(part) for part in parts_of(recipe) if part.data.binarized]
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
