"""The two learning-rate curves that none of fairseq's schedulers gives."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.optim.lr_scheduler import inverse_square_root_schedule as inverse_sqrt
from fairseq.optim.lr_scheduler import polynomial_decay_schedule as polynomial
from fairseq.optim.lr_scheduler import register_lr_scheduler

from moe_fairseq.config.registering import unless_taken
from moe_layers.options import ConfigError


@dataclass
class WSDConfig(polynomial.PolynomialDecayLRScheduleConfig):
    """The flags of `polynomial_decay`, and the length of the decay."""

    decay_updates: int = field(default=0, metadata={"help": "the last updates, which decay"})


@unless_taken(register_lr_scheduler("moe_wsd", dataclass=WSDConfig))
class MoEWSDSchedule(polynomial.PolynomialDecayLRSchedule):
    """Warm-up, a stable rate, and then `polynomial_decay`. `tri_stage` decays exponentially."""

    def __init__(self, cfg: Any, optimizer: Any) -> None:
        if not 0 < cfg.decay_updates <= cfg.total_num_update - cfg.warmup_updates:
            raise ConfigError(
                f"--decay-updates {cfg.decay_updates} is not allowed: use 1 or more, and at most "
                "--total-num-update less --warmup-updates"
            )
        super().__init__(cfg, optimizer)

    def step_update(self, num_updates: int) -> Any:
        """Set the rate that follows so many updates, and return it."""
        if num_updates < self.cfg.warmup_updates:
            return super().step_update(num_updates)
        left = min(max(self.total_num_update - num_updates, 0) / self.cfg.decay_updates, 1)
        end = self.end_learning_rate
        self.optimizer.set_lr(end + (self.lr - end) * left**self.power)
        return self.optimizer.get_lr()


@dataclass
class FlooredConfig(inverse_sqrt.InverseSquareRootLRScheduleConfig):
    """The flags of `inverse_sqrt`, and the floor."""

    min_lr: float = field(default=0.0, metadata={"help": "the least rate after the warm-up"})


@unless_taken(register_lr_scheduler("moe_inverse_sqrt", dataclass=FlooredConfig))
class MoEInverseSquareRootSchedule(inverse_sqrt.InverseSquareRootSchedule):
    """`inverse_sqrt`, which falls no lower than `--min-lr`."""

    def step_update(self, num_updates: int) -> Any:
        """Set the rate that follows so many updates, and return it."""
        floor = self.cfg.min_lr if num_updates >= self.cfg.warmup_updates else 0
        self.optimizer.set_lr(max(super().step_update(num_updates), floor))
        return self.optimizer.get_lr()
