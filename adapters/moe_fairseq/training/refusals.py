"""What fairseq would train wrongly with MoE layers, refused before the first step."""

import difflib
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.models import MODEL_DATACLASS_REGISTRY
from fairseq.models.wav2vec import wav2vec2
from fairseq.modules import LayerDropModuleList
from omegaconf import OmegaConf
from torch import nn

from moe_fairseq.checkpoint import retention
from moe_fairseq.config import branch_flags, flags
from moe_fairseq.data import blend
from moe_fairseq.model.architectures import MoEModel, moe_layers_of
from moe_fairseq.training.criteria import WithGateLoss
from moe_layers import Groups
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import size_of
from moe_layers.parallel.shard import split_parameters
from moe_layers.training.indexers import indexers_in

logger = logging.getLogger(__name__)

_TORCH_DDP = ("pytorch_ddp", "c10d")
_BACKENDS = (*_TORCH_DDP, "legacy_ddp", "no_c10d")
# Their state has a number per weight, and no weight's update looks at another's.
_OPTIMIZERS = ("adam", "adamax", "adagrad", "adadelta", "nag", "sgd")
# Their data sets draw from the same random generator as the training step.
_DRAWING_TASKS = (
    "denoising", "multilingual_denoising", "audio_pretraining", "audio_finetuning",
    "hubert_pretraining",
)  # fmt: skip
_COUNTS = ("moe_eval_every", "moe_keep_checkpoints", "moe_total_steps", "moe_flops_per_token")
_OUT_OF_STEP = "ranks would run different layers, and wait for each other for ever"


def refuse(messages: Iterable[str]) -> None:
    """Raise a `ConfigError` with a line for each of the `messages`, if there are any."""
    if text := "\n".join(dict.fromkeys(messages)):
        raise ConfigError(text)


def of_training(cfg: Any, model: nn.Module, criterion: nn.Module) -> Iterator[str]:
    """What is refused on any parallel layout. Each message names the flag and the remedy.

    Args:
        cfg: fairseq's whole config.
        model: One that has MoE layers.
        criterion: The run's.
    """
    yield from _of_criterion(cfg.criterion._name, model, criterion)
    if cfg.distributed_training.ddp_backend == "fully_sharded":
        yield (
            "--ddp-backend fully_sharded cannot be used with MoE layers: "
            "use pytorch_ddp or legacy_ddp, and save memory with --moe-expert-parallel-size"
        )
    ranks = cfg.distributed_training.distributed_world_size
    layers = [layer for layer in moe_layers_of(model) if layer.config.losses.global_batch]
    if layers and ranks > 1:
        if flag := _layerdrop(cfg, model):
            yield (f"{flag} cannot be used with --moe-losses-global-batch: {_OUT_OF_STEP}")
        if any(layer.groups.world is None for layer in layers):
            yield (
                "a layer with losses.global_batch has no groups, so it would count only its own "
                "rank's tokens: build it as MoE(config, Groups.create())"
            )


def of_any_twin(cfg: Any, model: nn.Module) -> Iterator[str]:
    """What is refused with or without MoE layers. The arguments are `of_training`'s."""
    for name in ("freeze_finetune_updates", "encoder_freezing_updates"):
        if flags.read(cfg.model, name) and any(one.is_dense for one in indexers_in(model)):
            yield (
                f"{flags.flag(name)} cannot be used with --sparse-attention-dense-steps: the "
                "frozen encoder's indexers would learn nothing in their dense stage. Drop one"
            )
    for name in _COUNTS:
        if not 0 <= (value := flags.read(cfg.model, name) or 0) < math.inf:
            yield f"{flags.flag(name)} {value} is not allowed: use a number above 0"
    if flags.read(cfg.model, "moe_wandb_dir") and not cfg.common.wandb_project:
        yield "--moe-wandb-dir would have no effect: add --wandb-project"
    yield from blend.refusals_of(cfg)
    yield from retention.refusals_of(cfg)
    is_typed = flags.read(cfg.model, "_name") in MODEL_DATACLASS_REGISTRY
    if isinstance(model, MoEModel) and OmegaConf.is_dict(cfg.model) and not is_typed:
        yield from _of_keys(cfg.model)


def _of_keys(given: Any) -> Iterator[str]:
    """Hydra takes any key for a model that has no dataclass, such as RoBERTa."""
    ours, refused = (
        flags.MoEFlags.__dataclass_fields__,
        branch_flags.reasons_in(branch_flags.REFUSED),
    )
    for key in given:
        if key in ours or not key.startswith(("moe", "cmr_", "sparse_att")) or not given.get(key):
            continue
        if reason := refused.get(flags.flag(key)):
            yield f"model.{key} cannot be used: {reason}. Leave it out"
        elif near := difflib.get_close_matches(key, ours, 1, 0.85):  # others may be the model's own
            yield f"model.{key} is not known: did you mean model.{near[0]}?"


def _of_criterion(name: str, model: nn.Module, criterion: nn.Module) -> Iterator[str]:
    if isinstance(criterion, WithGateLoss):
        return
    message = f"--criterion {name} would leave out the balance loss: use moe_{name}"
    if f"moe_{name}" not in CRITERION_REGISTRY:
        message += f', from a --user-dir that calls moe_fairseq.register_moe_criterion("{name}")'
    if any(isinstance(module, MoEModel) for module in model.modules()):
        yield message
        return
    # A user's own model has `aux_loss` in hand, and may have its own way to train on it.
    is_stock = type(criterion).__module__.startswith("fairseq.")
    if is_stock and any(layer.config.losses.balance for layer in moe_layers_of(model)):
        logger.warning("moe-layers: unless the model itself passes `aux_loss` on, %s", message)


def of_logs(cfg: Any, logging_outputs: list[dict[str, Any]]) -> Iterator[str]:
    """What only a step shows, in its `logging_outputs` under one of our criteria."""
    if any(logging_outputs) and not any("moe_gate_loss" in log for log in logging_outputs):
        yield (
            f"--task {cfg.task._name} would leave out the balance loss: its train_step and "
            "valid_step must call criterion(model, sample), and pass its loss and its log on"
        )


def _layerdrop(cfg: Any, model: nn.Module) -> str | None:
    """What asks for LayerDrop, if anything does."""
    for name in ("encoder_layerdrop", "decoder_layerdrop", "layerdrop"):
        if flags.read(cfg.model, name):
            return flags.flag(name)
    for name, module in model.named_modules():
        drops = (isinstance(module, LayerDropModuleList) and module.p) or (
            isinstance(module, wav2vec2.TransformerEncoder) and module.layerdrop
        )
        if drops and moe_layers_of(module):
            return f"LayerDrop in {name}"
    return None


def of_split_training(cfg: Any, model: nn.Module, criterion: nn.Module) -> Iterator[str]:
    """What else is refused when experts are split over ranks. The arguments are `of_training`'s."""
    backend, optimizer = cfg.distributed_training.ddp_backend, cfg.optimizer._name
    split, layerdrop = split_parameters(model), _layerdrop(cfg, model)
    mixes = "it would mix different experts"
    reasons = [
        (
            backend not in _BACKENDS,
            f"--ddp-backend {backend}",
            f"{mixes}: use pytorch_ddp or legacy_ddp",
        ),
        (
            backend in _TORCH_DDP
            and all(p in split for p in model.parameters() if p.requires_grad),
            f"--ddp-backend {backend}",
            "only experts are trained, which leaves it nothing to reduce: use legacy_ddp",
        ),
        (
            optimizer not in _OPTIMIZERS,
            f"--optimizer {optimizer}",
            f"its update would depend on the parallel layout: use one of {', '.join(_OPTIMIZERS)}",
        ),
        (
            flags.read(cfg.optimizer, "fp16_adam_stats"),
            "--fp16-adam-stats",
            "each rank scales its moments alone, and a checkpoint has room for one scale: leave "
            "it out, and add --reset-optimizer once if the checkpoint was saved with it",
        ),
        (cfg.optimization.use_bmuf, "--use-bmuf", mixes),
        (cfg.distributed_training.zero_sharding != "none", "--zero-sharding", mixes),
        (cfg.common.amp, "--amp", "only some ranks would see an overflow: use --fp16 or --bf16"),
        (layerdrop, layerdrop, _OUT_OF_STEP),
        (
            flags.read(cfg.model, "moe_tensor_parallel_size") > 1
            and cfg.task._name in _DRAWING_TASKS
            and not cfg.dataset.num_workers,
            "--num-workers 0",
            "this task's reading thread would give tensor-parallel ranks different noise: use 1",
        ),
        (
            split_parameters(criterion),
            "an MoE layer in the criterion",
            "only the model's experts are gathered for a checkpoint: move it into the model",
        ),
    ]
    for refused, flag, reason in reasons:
        if refused:
            yield f"{flag} cannot be used when experts are split over ranks: {reason}"


def groups_of(model: nn.Module) -> Groups:
    """Find the groups that say how a run's batches are shared out.

    Args:
        model: One with split experts. Its layers may split them over different numbers of ranks.

    Returns:
        Those of its first split layer.

    Raises:
        ConfigError: A layer's groups do not account for all ranks, or the layers disagree on which
            ranks share a batch.
    """
    found = [layer.groups for layer in moe_layers_of(model) if layer.groups.splits_experts]
    for groups in found:
        tensor = size_of(groups.tensor)
        spans = {
            size_of(groups.world),
            groups.data_size * tensor,
            size_of(groups.expert) * tensor * size_of(groups.replica),
        }
        if spans != {dist.get_world_size()}:
            raise ConfigError(
                f"an MoE layer's groups do not span the {dist.get_world_size()} ranks: `world`, "
                "`data` x `tensor` and `expert` x `tensor` x `replica` each must. "
                "Groups.create(expert, tensor) makes such groups"
            )
        if groups.expert_and_tensor or groups.sequence or groups.host_averages_experts:
            raise ConfigError(
                "Groups' expert_and_tensor, sequence and host_averages_experts cannot be used "
                "with fairseq: leave them out"
            )
    if len({_tensor_ranks(groups) for groups in found}) > 1:
        raise ConfigError(
            "the model's MoE layers have different tensor groups, and a tensor group's ranks must "
            "share a batch: give all layers whose experts are split the same one"
        )
    return found[0]


def _tensor_ranks(groups: Groups) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(groups.tensor) if groups.shares_tokens else ())
