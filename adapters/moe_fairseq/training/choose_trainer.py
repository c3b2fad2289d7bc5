"""Gives every model that holds our layers our trainers. Stock models keep the stock one."""

import logging

from fairseq.distributed import FullyShardedDataParallel
from fairseq.trainer import Trainer
from torch import nn

from moe_fairseq.compat import hooks
from moe_fairseq.model.architectures import MoEModel, moe_layers_of
from moe_fairseq.training.split_trainer import SplitExpertsTrainer
from moe_fairseq.training.trainer import MoETrainer
from moe_layers import MoE, SparseAttention

logger = logging.getLogger(__name__)


def trainer_for(asked: type, model: nn.Module, criterion: nn.Module | None) -> type:
    """The class that is built by `asked(cfg, task, model, criterion)`.

    Args:
        asked: fairseq's `Trainer`, or a subclass. A user's gains our trainer as a base where it
            could not do without: with split experts.
        model: The model to train.
        criterion: Its criterion.
    """
    if issubclass(asked, MoETrainer):
        return asked
    layers = moe_layers_of(nn.ModuleList([model, criterion] if criterion else [model]))
    if any(layer.groups.splits_experts for layer in layers):
        if asked is Trainer:
            return SplitExpertsTrainer
        return type(asked.__name__, (asked, SplitExpertsTrainer), {})
    is_own = not any(isinstance(one, MoEModel) for one in model.modules())
    if is_own and isinstance(model, FullyShardedDataParallel):  # ours needs whole parameters
        if any(x.config.routing.balancing_bias or x.config.losses.global_batch for x in layers):
            logger.warning(
                "moe-layers: --ddp-backend fully_sharded keeps fairseq's own trainer, so your "
                "task must call moe_layers.update_balance after each step"
            )
        return asked
    has_ours = not is_own or any(isinstance(one, MoE | SparseAttention) for one in model.modules())
    return MoETrainer if has_ours and asked is Trainer else asked


hooks.trainer_class(trainer_for)
hooks.awaited_save(MoETrainer, MoETrainer.run_save)
