"""Turns a recipe into a `fairseq-train` command."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary, indexed_dataset

from moe_fairseq import trained
from moe_fairseq.flags import FIELDS, flag
from moe_layers.checkpoint import finding
from moe_layers.checkpoint.files import torch_save
from moe_layers.checkpoint.formats.fairseq import step_in
from moe_layers.options import ConfigError, as_text
from moe_recipes.hosts import Host, LanguageModel, attention_flags, words
from moe_recipes.schema import Recipe
from moe_recipes.text import Corpus

# fairseq reads a whole item for every sequence that it cuts from it. A sequence that starts with
# an item loses the token before it, which a prime length makes rare.
_ITEM_TOKENS = 4099


class FairseqHost(Host):
    def write_data(self, corpus: Corpus, folder: Path) -> None:
        dictionary = Dictionary()
        for byte in range(256):
            dictionary.add_symbol(str(byte))
        dictionary.save(str(folder / "dict.txt"))
        for split, text in corpus._asdict().items():
            builder = indexed_dataset.make_builder(
                str(folder / f"{split}.bin"), "mmap", len(dictionary)
            )
            tokens = np.frombuffer(text, np.uint8).astype(np.int16) + dictionary.nspecial
            for item in torch.from_numpy(tokens).split(_ITEM_TOKENS):
                builder.add_item(item)
            builder.finalize(str(folder / f"{split}.idx"))

    def saved_step(self, recipe: Recipe) -> int:
        last = recipe.checkpoints / "checkpoint_last.pt"
        if not any(recipe.checkpoints.glob("checkpoint*.pt")):
            return 0
        with finding.naming_a_whole_one("fairseq", last):
            return step_in(torch_save.read(last)) or 0

    def open_model(self, checkpoint: Path, data: Path | None) -> LanguageModel:
        return trained.open_model(checkpoint, data)

    def check(self, recipe: Recipe) -> None:
        parallel = recipe.parallel
        if ":" in recipe.out:
            raise ConfigError(f"out={recipe.out} is not allowed: fairseq splits a path at ':'")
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

    def command(self, recipe: Recipe, device: str) -> list[str]:
        model, train, parallel = recipe.model, recipe.train, recipe.parallel
        settings: dict[str, Any] = {
            "--user-dir": Path(__file__).parent,
            "--task": "language_modeling",
            "--arch": "moe_transformer_lm",
            "--decoder-layers": model.layers,
            "--decoder-embed-dim": model.dim,
            "--decoder-input-dim": model.dim,
            "--decoder-output-dim": model.dim,
            "--decoder-ffn-embed-dim": model.ffn_dim,
            "--decoder-attention-heads": model.heads,
            "--decoder-normalize-before": True,
            "--activation-fn": "gelu",
            "--dropout": model.dropout,
            **_moe_settings(recipe),
            **attention_flags(recipe),
            "--tokens-per-sample": recipe.data.sequence_length,
            "--batch-size": train.micro_batch,
            "--required-batch-size-multiple": 1,
            "--update-freq": train.micro_batches // parallel.data_size,
            "--num-workers": 0,
            "--data-buffer-size": 0,
            "--optimizer": "adam",
            "--adam-betas": "(0.9,0.95)",
            "--weight-decay": train.weight_decay,
            "--clip-norm": train.clip_norm,
            "--lr": train.lr,
            "--lr-scheduler": "polynomial_decay",
            "--warmup-updates": train.warmup_steps,
            "--total-num-update": train.steps,
            "--end-learning-rate": train.final_lr,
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
            "--finetune-from-model": train.init_from and finding.find(train.init_from)[1],
            "--save-interval-updates": train.save_every,
            "--keep-interval-updates": 2,
            "--no-epoch-checkpoints": True,
            # Epochs of a short text would otherwise each end in a validation and a save.
            "--save-interval": 10**9,
            "--validate-interval": 10**9,
            "--log-format": "simple",
            "--log-interval": 10,
            "--moe-metrics-file": recipe.metrics,
        }
        return ["fairseq-train", str(recipe.prepared), *words(settings), *recipe.host_args]


def _moe_settings(recipe: Recipe) -> dict[str, Any]:
    if recipe.moe is None:
        return {}
    values = recipe.moe_options
    return {
        "--moe-freq": recipe.model.moe_every,
        **{flag(FIELDS[path]): as_text(values[path]) for path in FIELDS if path in values},
        "--criterion": "moe_cross_entropy",
        "--moe-gate-loss-wt": recipe.moe.losses.balance,
        "--moe-gate-loss-combine-method": "sum",
    }
