"""Turns a recipe into a command for our pretrain script. It loads Megatron only where it must."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moe_layers.options import ConfigError, as_text
from moe_megatron.recipe.commands import ChecksCommands
from moe_recipes.data.corpus import Corpus, Tokens
from moe_recipes.data.prepared import describe
from moe_recipes.data.tokenizers import end_of_document
from moe_recipes.hosts import (
    Footprint,
    Host,
    LanguageModel,
    Weight,
    attention_flags,
    rows_for,
    word_for,
    words,
)
from moe_recipes.hosts.flops import flops_per_token
from moe_recipes.hosts.matrices import matrices_of
from moe_recipes.installing import install_command
from moe_recipes.quiet import quiet
from moe_recipes.recipe.conflicts import require_divisor, require_values
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import OPTIONAL_KEYS, PRETRAINING_KEYS, Recipe

_SCRIPT = (sys.executable, "-m", "moe_megatron.pretrain")
_RECOMPUTE = {
    "--recompute-granularity": "full",
    "--recompute-method": "uniform",
    "--recompute-num-layers": 1,
}
_SCHEDULES = {"wsd": "WSD", "inverse_sqrt": "inverse-square-root"}
_MUON_SCALE = 0.2  # its steps are then about as long as AdamW's, so both take the same rate
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model.encoder_layers": (0,),
    "model.activation": ("gelu", "swiglu"),
    "train.label_smoothing": (0,),
}


def _prefix(name: str) -> Path:
    """The name of either file will do as well."""
    path = expand_home(name)
    return path.with_suffix("") if path.suffix in (".bin", ".idx") and path.is_file() else path


def _install_patches() -> None:
    from moe_megatron import compat

    compat.install()


class MegatronHost(ChecksCommands, Host):
    """`host: megatron`. `Host` documents the methods."""

    needs = ("megatron", "psutil", "pydantic", "regex", "six")
    distributions = ("megatron-core",)
    checkpoint_format = "megatron"
    splits_sequences = True
    keeps_scores = keeps_mask = False
    keeps_documents = True
    optional_keys = (*OPTIONAL_KEYS, *PRETRAINING_KEYS)
    data_caches = ("train/cache",)  # the order of documents and samples

    def install_command(self) -> str:
        return install_command("megatron")

    def vocab_size(self, recipe: Recipe, corpus: Corpus) -> int:
        if recipe.data.binarized and not recipe.data.tokenizer:
            if not recipe.model.vocab_size:
                raise ConfigError(
                    "data.binarized does not say how many tokens there are: "
                    "set data.tokenizer or model.vocab_size"
                )
            return recipe.model.vocab_size
        return rows_for(recipe, corpus)

    def write_text(self, runs: Iterable[Tokens], prefix: Path, vocab_size: int) -> None:
        with quiet():
            from moe_megatron.recipe import datasets

        datasets.write_text(runs, prefix, vocab_size)

    def binarized_files(self, recipe: Recipe) -> list[Path]:
        files = []
        for key, name in (("binarized", recipe.data.binarized), ("valid", recipe.data.valid)):
            for file in (Path(f"{_prefix(name)}.{end}") for end in ("idx", "bin") if name):
                if not file.is_file() or not file.stat().st_size:
                    raise ConfigError(
                        f"data.{key}={name}: {file} is missing or empty: "
                        "give the prefix of Megatron's .bin and .idx files"
                    )
                files.append(file)
        return files

    def training_tokens(self, recipe: Recipe) -> int:
        with quiet():
            from moe_megatron.recipe import datasets

        data = recipe.data
        return datasets.count_tokens(
            _training_prefix(recipe), bool(data.binarized and not data.valid)
        )

    def saved_step(self, recipe: Recipe) -> int:
        from moe_layers.convert.finding import explaining_damage
        from moe_layers.convert.formats.megatron import MegatronFormat, latest_in

        latest = latest_in(recipe.checkpoints)
        if latest is None:
            return 0
        with explaining_damage(format := MegatronFormat(), latest):
            return format.read(latest).step or 0

    def best_checkpoint(self, recipe: Recipe) -> tuple[Path, int]:
        from moe_layers.convert.formats.megatron import folder_of
        from moe_megatron.checkpoint.retention import best_step

        latest = self.saved_step(recipe)
        if not (step := latest and best_step(recipe.checkpoints, latest)):
            raise ConfigError(
                f"no checkpoint of {recipe.out} was validated: leave --best out, or train with "
                "train.keep_checkpoints or train.eval_every"
            )
        return folder_of(recipe.checkpoints, step), step

    def open_model(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None = None
    ) -> LanguageModel:
        _install_patches()
        from moe_megatron.recipe.trained import open_model

        return open_model(checkpoint, attention_flags(recipe) if recipe else {})

    def open_model_in_bf16(
        self, checkpoint: Path, data: Path | None, recipe: Recipe | None
    ) -> LanguageModel:
        _install_patches()
        from moe_megatron.recipe.trained import open_model

        return open_model(checkpoint, attention_flags(recipe) if recipe else {}, bf16=True)

    def held_out(self, data: Path) -> Iterable[Tokens]:
        from moe_megatron.recipe import datasets

        made = describe(data)
        if made.binarized and not made.valid:
            return datasets.read_text(_prefix(made.binarized), only_held_out=True)
        return datasets.read_text(_prefix(made.valid) if made.valid else data / "valid")

    def weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        _install_patches()
        from moe_megatron.recipe.sizes import weights_of

        return weights_of(self.command(recipe, "cpu", vocab_size)[len(_SCRIPT) :])

    def approximate_weights(self, recipe: Recipe, vocab_size: int) -> list[Weight]:
        return matrices_of(recipe, vocab_size, tied=True, learns_positions=True)

    def footprint(self, recipe: Recipe) -> Footprint:
        # Gradients are fp32. In half precision the optimizer has an fp32 weight too.
        moments = 4 if recipe.train.optimizer == "muon" else 8
        is_half = recipe.train.precision != "fp32"
        return Footprint(6, moments + 4, 4) if is_half else Footprint(8, moments, 4)

    def patches(self) -> list[str]:
        _install_patches()
        from moe_megatron import compat
        from moe_megatron.pretrain import loop  # noqa: F401

        return sorted(compat.PATCHES.applied)

    def own_layer(self, layer: Any) -> Any:
        import torch

        if layer.router.weight.is_cuda != torch.cuda.is_available():
            raise ConfigError("Megatron uses a GPU if it sees one: set CUDA_VISIBLE_DEVICES=''")
        _install_patches()
        from moe_megatron.recipe.stock_layer import twin_of

        return twin_of(layer)

    def check(self, recipe: Recipe) -> None:
        model, parallel = recipe.model, recipe.parallel
        require_values(recipe, _SUPPORTED)
        latent = (model.kv_lora_rank or 0) + model.rope_width
        for name, size, divided, value in (
            ("tensor", parallel.tensor, "model.kv_heads", model.kv_heads or 0),
            ("tensor", parallel.tensor, "model.heads", model.heads),
            ("tensor", parallel.tensor, "model.ffn_dim", model.ffn_dim),
            ("tensor", parallel.tensor, "data.sequence_length", recipe.data.sequence_length),
            ("tensor", parallel.tensor, "model.q_lora_rank", model.q_lora_rank or 0),
            ("tensor", parallel.tensor, "model.kv_lora_rank + model.qk_rope_head_dim", latent),
            ("tensor", parallel.tensor, "model.dim", model.dim if model.mtp_layers else 0),
        ):
            require_divisor(f"parallel.{name}", size, divided, value)
        if parallel.context > 1:  # each rank has two chunks, which its tensor ranks share out
            parts, length = 2 * parallel.context * parallel.tensor, recipe.data.sequence_length
            require_divisor(
                "2 x parallel.context x parallel.tensor", parts, "data.sequence_length", length
            )
        if parallel.chunks > model.layers:
            chunks = f" x parallel.virtual_pipeline={parallel.virtual_pipeline}"
            raise ConfigError(
                f"parallel.pipeline={parallel.pipeline}{chunks * (parallel.virtual_pipeline > 1)} "
                f"is not allowed: use at most model.layers ({model.layers})"
            )
        _check_latent_and_mtp(recipe)
        _check_muon(recipe)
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
        if (
            recipe.parallel.tensor * recipe.parallel.context > 1
            and recipe.moe
            and recipe.moe.capacity
        ):
            return {
                "moe.capacity": "under sequence parallelism each rank has its own capacity limit"
            }
        return {}

    def gradient_flags(self, folder: Path) -> list[str]:
        return ["--gradients-dir", str(folder)]

    def command(self, recipe: Recipe, device: str, vocab_size: int) -> list[str]:
        model, train, parallel = recipe.model, recipe.train, recipe.parallel
        sizes = {
            "--tensor-model-parallel-size": parallel.tensor,
            "--sequence-parallel": parallel.tensor > 1,
            "--pipeline-model-parallel-size": parallel.pipeline,
            **_pipeline_settings(recipe),
            "--context-parallel-size": parallel.context if parallel.context > 1 else None,
            "--expert-model-parallel-size": parallel.expert,
            "--expert-tensor-parallel-size": parallel.expert_tensor_size,
        }
        settings: dict[str, Any] = {
            **_data_settings(recipe),
            "--vocab-size": vocab_size,
            "--seq-length": recipe.data.sequence_length,
            "--num-layers": model.layers,
            "--hidden-size": model.dim,
            "--ffn-hidden-size": model.ffn_dim,
            "--num-attention-heads": model.heads,
            "--num-query-groups": model.kv_heads,
            "--kv-channels": model.head_dim,
            "--qk-layernorm": model.qk_norm,
            "--swiglu": model.activation == "swiglu",
            "--normalization": "RMSNorm" if model.norm == "rms" else None,
            "--norm-epsilon": model.norm_epsilon,
            "--position-embedding-type": "rope" if model.rope_base else None,
            "--rotary-base": model.rope_base,
            "--untie-embeddings-and-output-weights": model.tie_embeddings is False,
            "--disable-bias-linear": True,
            "--init-method-std": round(model.dim**-0.5, 4),  # its default suits wide models alone
            "--hidden-dropout": model.dropout,
            "--attention-dropout": 0.0,
            **_latent_settings(recipe),
            "--mtp-num-layers": model.mtp_layers or None,
            "--mtp-loss-scaling-factor": train.mtp_loss_weight,
            **(_gpu_settings() if device == "cuda" else {}),
            **_moe_settings(recipe),
            **attention_flags(recipe),
            **(sizes if parallel.ranks > 1 else {}),
            **(_RECOMPUTE if train.recompute else {}),
            "--use-distributed-optimizer": train.shard_optimizer,
            "--micro-batch-size": train.micro_batch,
            "--global-batch-size": train.micro_batch * train.micro_batches,
            "--train-iters": train.steps,
            "--stop-after": train.stop_after,
            **_optimizer_settings(recipe),
            "--seed": train.seed,
            "--bf16": train.precision == "bf16",
            "--fp16": train.precision == "fp16",
            "--save": recipe.checkpoints,
            "--load": recipe.first_weights,
            "--save-interval": train.save_every,
            "--keep-checkpoints": train.keep_checkpoints,
            "--tensorboard-dir": recipe.tensorboard,
            f"--wandb-project={train.wandb}": bool(train.wandb),  # it may begin with a hyphen
            "--wandb-save-dir": train.wandb and recipe.folder,
            "--flops-per-token": round(flops_per_token(recipe, vocab_size)),
            "--metrics-file": recipe.metrics,
            "--stop-file": recipe.stop_file,
        }
        spec = ["--spec", "moe_megatron", "layer_spec"]
        return [*_SCRIPT, *spec, *_blend_words(recipe), *words(settings), *recipe.host_args]


def _data_settings(recipe: Recipe) -> dict[str, Any]:
    data, train = recipe.data, recipe.train
    validates = train.eval_every or train.keep_checkpoints
    one_corpus = {
        "--data-path": _training_prefix(recipe),
        "--hold-out": bool(data.binarized and not data.valid),
        "--valid-data-path": _held_out_prefix(recipe) if validates else None,
    }
    return ({} if data.blend else one_corpus) | {
        "--eval-interval": train.eval_every,
        "--data-cache-path": recipe.folder / "indices" if data.binarized or data.blend else None,
        "--mask-documents-at": end_of_document(recipe) if data.mask_documents else None,
    }


def _blend_words(recipe: Recipe) -> list[str]:
    found = []
    for name, weight, alone in recipe.corpora:
        prefixes = filter(None, [_training_prefix(alone), _held_out_prefix(alone)])
        found += ["--corpus", name, repr(weight), *map(word_for, prefixes)]
    return found


def _optimizer_settings(recipe: Recipe) -> dict[str, Any]:
    train = recipe.train
    muon = {"--optimizer": "muon", "--muon-extra-scale-factor": _MUON_SCALE}
    return (muon if train.optimizer == "muon" else {}) | {
        "--lr": train.lr,
        "--min-lr": train.final_lr,
        "--lr-warmup-iters": train.warmup_steps,
        "--lr-decay-style": _SCHEDULES.get(train.schedule, train.schedule),
        "--lr-wsd-decay-iters": train.wsd_decay_steps if train.schedule == "wsd" else None,
        "--adam-beta1": train.adam_beta1,
        "--adam-beta2": train.adam_beta2,
        "--weight-decay": train.weight_decay,
        "--clip-grad": train.clip_norm,
    }


def _training_prefix(recipe: Recipe) -> Path:
    return _prefix(recipe.data.binarized) if recipe.data.binarized else recipe.prepared / "train"


def _held_out_prefix(recipe: Recipe) -> Path | None:
    if not recipe.data.binarized:
        return recipe.prepared / "valid"
    return _prefix(recipe.data.valid) if recipe.data.valid else None


def _check_latent_and_mtp(recipe: Recipe) -> None:
    model = recipe.model
    for key, used in (("kv_lora_rank", model.kv_lora_rank), ("mtp_layers", model.mtp_layers)):
        if used and not model.rope_base:
            raise ConfigError(f"model.{key} needs rotary positions: set model.rope_base")
    if model.mtp_layers and recipe.attention:
        raise ConfigError(
            "model.mtp_layers cannot be used with a sparse attention: set attention=null"
        )
    if model.kv_lora_rank and recipe.attention and recipe.attention.scorer == "indexer":
        raise ConfigError(
            "model.kv_lora_rank cannot be used with attention.scorer=indexer: use mean_key"
        )


def _check_muon(recipe: Recipe) -> None:
    train = recipe.train
    if train.optimizer != "muon":
        return
    if train.shard_optimizer or train.precision == "fp16":
        use = "train.shard_optimizer=false" if train.shard_optimizer else "train.precision=bf16"
        raise ConfigError(f"train.optimizer=muon needs {use}: set that, or use adamw")
    if not find_spec("emerging_optimizers"):
        from moe_megatron.compat import INSTALL_MUON

        raise ConfigError(f"train.optimizer=muon lacks a package: run `{INSTALL_MUON}`")


def _gpu_settings() -> dict[str, Any]:
    has_engine = find_spec("transformer_engine") is not None
    return {
        "--transformer-impl": "transformer_engine" if has_engine else None,
        "--overlap-grad-reduce": True,
    }


def _pipeline_settings(recipe: Recipe) -> dict[str, Any]:
    model, parallel = recipe.model, recipe.parallel
    settings: dict[str, Any] = {}
    if parallel.virtual_pipeline > 1:
        settings["--virtual-pipeline-model-parallel-size"] = parallel.virtual_pipeline
    if model.layers % parallel.chunks:
        chunks = "|".join(f"t*{depth}" for depth in parallel.depths(model.layers))
        settings["--pipeline-model-parallel-layout"] = f"E{chunks}{'m' * model.mtp_layers}L"
    return settings


def _latent_settings(recipe: Recipe) -> dict[str, Any]:
    if not (model := recipe.model).kv_lora_rank:
        return {}
    return {
        "--multi-latent-attention": True,
        "--q-lora-rank": model.q_lora_rank or "null",
        "--kv-lora-rank": model.kv_lora_rank,
        "--qk-head-dim": model.head_width,
        "--qk-pos-emb-head-dim": model.rope_width,
        "--v-head-dim": model.value_width,
        "--rope-type": "rope",
        "--normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",  # another default
    }


def _moe_settings(recipe: Recipe) -> dict[str, Any]:
    from moe_megatron.config.options import FLAGS

    moe, model = recipe.moe, recipe.model
    if moe is None:
        return {}
    values = recipe.moe_options
    positions = model.moe_positions(model.layers)
    pattern = ",".join(str(int(index in positions)) for index in range(model.layers))
    return {
        "--num-experts": moe.num_experts,
        "--moe-ffn-hidden-size": moe.hidden_dim,
        "--moe-router-topk": moe.top_k,
        "--moe-router-pre-softmax": not moe.renormalizes,
        "--moe-layer-freq": f"[{pattern}]" if "0" in pattern else None,
        "--moe-aux-loss-coeff": moe.losses.balance,
        "--moe-z-loss-coeff": moe.losses.z or None,
        **{flag: as_text(values[path]) for path, flag in FLAGS.items() if path in values},
    }
