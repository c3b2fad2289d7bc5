"""Turns a recipe into a command for our pretrain script."""

import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moe_layers.checkpoint import finding
from moe_layers.checkpoint.formats.megatron import latest_in, read
from moe_layers.options import ConfigError, as_text
from moe_megatron import compat
from moe_megatron.own_options import FLAGS
from moe_recipes.hosts import Host, LanguageModel, attention_flags, words
from moe_recipes.schema import Recipe, require_divisor
from moe_recipes.text import Corpus


class MegatronHost(Host):
    def __init__(self) -> None:
        if importlib.util.find_spec("megatron.core") is None:
            raise ModuleNotFoundError(name="megatron.core")

    def write_data(self, corpus: Corpus, folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):  # of Transformer Engine, unused here
            from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        for split, text in corpus._asdict().items():
            builder = IndexedDatasetBuilder(str(folder / f"{split}.bin"), np.uint16)
            builder.add_document(np.frombuffer(text, np.uint8), [len(text)])
            builder.finalize(str(folder / f"{split}.idx"))

    def saved_step(self, recipe: Recipe) -> int:
        latest = latest_in(recipe.checkpoints)
        if latest is None:
            return 0
        with finding.naming_a_whole_one("megatron", latest):
            return read(latest).step or 0

    def open_model(self, checkpoint: Path, data: Path | None) -> LanguageModel:
        compat.install()
        from moe_megatron.trained import open_model

        return open_model(checkpoint)

    def own_layer(self, layer: Any) -> Any:
        if layer.router.weight.is_cuda != torch.cuda.is_available():
            raise ConfigError("Megatron uses a GPU if it sees one: set CUDA_VISIBLE_DEVICES=''")
        compat.install()
        from moe_megatron.own_layer import twin_of

        return twin_of(layer)

    def check(self, recipe: Recipe) -> None:
        model, parallel = recipe.model, recipe.parallel
        for name, size, divided, value in (
            ("tensor", parallel.tensor, "model.heads", model.heads),
            ("tensor", parallel.tensor, "model.ffn_dim", model.ffn_dim),
            ("tensor", parallel.tensor, "data.sequence_length", recipe.data.sequence_length),
            ("pipeline", parallel.pipeline, "model.layers", model.layers),
        ):
            require_divisor(f"parallel.{name}", size, divided, value)
        if recipe.moe and recipe.moe.top_k == 1 and recipe.moe.renormalizes:
            raise ConfigError(
                "moe.routing.renormalize=true at moe.top_k=1 cuts the router's gradient, "
                "and Megatron refuses it: use false"
            )
        if recipe.moe and recipe.moe.bias:
            require_divisor(
                "parallel.expert_tensor", parallel.expert_tensor_size, "model.dim", model.dim
            )

    def depends_on_layout(self, recipe: Recipe) -> dict[str, str]:
        if recipe.parallel.tensor > 1 and recipe.moe and recipe.moe.capacity:
            return {"moe.capacity": "under sequence parallelism each rank has a queue of its own"}
        return {}

    def gradient_flags(self, folder: Path) -> list[str]:
        return ["--gradients-dir", str(folder)]

    def command(self, recipe: Recipe, device: str) -> list[str]:
        model, train, parallel = recipe.model, recipe.train, recipe.parallel
        sizes = {
            "--tensor-model-parallel-size": parallel.tensor,
            "--sequence-parallel": parallel.tensor > 1,
            "--pipeline-model-parallel-size": parallel.pipeline,
            "--expert-model-parallel-size": parallel.expert,
            "--expert-tensor-parallel-size": parallel.expert_tensor_size,
        }
        settings: dict[str, Any] = {
            "--data-path": recipe.prepared / "train",
            "--vocab-size": 256,
            "--seq-length": recipe.data.sequence_length,
            "--num-layers": model.layers,
            "--hidden-size": model.dim,
            "--ffn-hidden-size": model.ffn_dim,
            "--num-attention-heads": model.heads,
            "--disable-bias-linear": True,
            "--init-method-std": round(model.dim**-0.5, 4),  # its default suits wide models alone
            "--hidden-dropout": model.dropout,
            "--attention-dropout": 0.0,
            **_moe_settings(recipe),
            **attention_flags(recipe),
            **(sizes if parallel.ranks > 1 else {}),
            "--micro-batch-size": train.micro_batch,
            "--global-batch-size": train.micro_batch * train.micro_batches,
            "--train-iters": train.steps,
            "--stop-after": train.stop_after,
            "--lr": train.lr,
            "--min-lr": train.final_lr,
            "--lr-warmup-iters": train.warmup_steps,
            "--adam-beta2": 0.95,
            "--weight-decay": train.weight_decay,
            "--clip-grad": train.clip_norm,
            "--seed": train.seed,
            "--bf16": train.precision == "bf16",
            "--fp16": train.precision == "fp16",
            "--save": recipe.checkpoints,
            "--load": train.init_from,
            "--save-interval": train.save_every,
            "--metrics-file": recipe.metrics,
        }
        script = [
            sys.executable,
            "-m",
            "moe_megatron.pretrain",
            "--spec",
            "moe_megatron",
            "layer_spec",
        ]
        return [*script, *words(settings), *recipe.host_args]


def _moe_settings(recipe: Recipe) -> dict[str, Any]:
    moe, model = recipe.moe, recipe.model
    if moe is None:
        return {}
    values = recipe.moe_options
    pattern = ",".join(
        str(int((index + 1) % model.moe_every == 0)) for index in range(model.layers)
    )
    return {
        "--num-experts": moe.num_experts,
        "--moe-ffn-hidden-size": moe.hidden_dim,
        "--moe-router-topk": moe.top_k,
        "--moe-router-pre-softmax": not moe.renormalizes,
        "--moe-layer-freq": f"[{pattern}]" if model.moe_every > 1 else None,
        "--moe-aux-loss-coeff": moe.losses.balance,
        "--moe-z-loss-coeff": moe.losses.z or None,
        **{flag: as_text(values[path]) for path, flag in FLAGS.items() if path in values},
    }
