"""Gives our models our trainers. Stock models keep the stock one."""

from fairseq.trainer import Trainer
from torch import nn

from moe_fairseq.compat import hooks
from moe_fairseq.model.architectures import MoEModel
from moe_fairseq.training.split_trainer import SplitExpertsTrainer
from moe_fairseq.training.trainer import MoETrainer
from moe_layers.parallel.shard import split_parameters


def trainer_for(model: nn.Module) -> type:
    """The class that `Trainer(cfg, task, model, criterion)` builds for `model`."""
    if not any(isinstance(module, MoEModel) for module in model.modules()):
        return Trainer
    return SplitExpertsTrainer if split_parameters(model) else MoETrainer


hooks.trainer_class(trainer_for)
