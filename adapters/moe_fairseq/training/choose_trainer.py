"""Gives our models our trainers. Stock models keep the stock one."""

from typing import Any

from fairseq.trainer import Trainer

from moe_fairseq.model.architectures import MoEModel
from moe_fairseq.training.split_trainer import SplitExpertsTrainer
from moe_fairseq.training.trainer import MoETrainer
from moe_layers.parallel.shard import split_parameters


def _new_trainer(cls: type, *arguments: Any, **options: Any) -> Any:
    model = options.get("model", arguments[2] if len(arguments) > 2 else None)
    if (
        cls is Trainer
        and model is not None
        and any(isinstance(m, MoEModel) for m in model.modules())
    ):
        cls = SplitExpertsTrainer if split_parameters(model) else MoETrainer
    return object.__new__(cls)


# fairseq-train has bound the name `Trainer` before it loads this plugin.
Trainer.__new__ = _new_trainer
