"""The stock criteria plus the routers' losses, under the names of fairseq's `moe` branch."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any, Optional

import torch
from fairseq import criterions, metrics
from fairseq.criterions import adaptive_loss, cross_entropy, register_criterion
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from torch import Tensor

from moe_fairseq.config.flags import OPTIONS
from moe_fairseq.config.registering import unless_taken
from moe_fairseq.model import own_layers
from moe_fairseq.model.architectures import moe_layers_of
from moe_fairseq.model.reports import RouterReport
from moe_fairseq.training import logs
from moe_layers import MoE
from moe_layers.convert.formats.fairseq import CRITERIA
from moe_layers.options import ConfigError, suggest


@dataclass
class GateLossConfig(FairseqDataclass):
    """The flags of the balance loss. Put it among the bases of a criterion's config."""

    moe_gate_loss_wt: Optional[float] = field(  # noqa: UP045 - fairseq reads the type's text
        default=None,
        metadata={"help": "weight of the balance loss (default: the preset's, or 0.01)"},
    )
    moe_gate_loss_combine_method: ChoiceEnum(["average", "sum"]) = field(  # type: ignore[valid-type]
        default="average", metadata={"help": "how the layers' losses are combined"}
    )
    moe_gate_loss_transform: ChoiceEnum(["none"]) = field(  # type: ignore[valid-type]
        default="none", metadata={"help": "only 'none': 'neg_log' would reward imbalance"}
    )


class WithGateLoss:
    """Put this before any criterion among a class's bases, and `GateLossConfig` in its config.

    The loss becomes `inner + sample_size * (weight * balance loss + the other weighted losses)`.
    """

    gate_loss_weight: float | None
    averages_layers: bool
    # The rows of the logged loads, where a task calls the criterion with parts of its model.
    logged_layers: tuple[MoE, ...] = ()

    @classmethod
    def add_args(cls, parser: Any) -> None:
        """Give `parser` the inner criterion's flags, and ours."""
        super().add_args(parser)  # type: ignore[misc]
        gen_parser_from_dataclass(parser, GateLossConfig())

    @classmethod
    def build_criterion(cls, cfg: Any, task: Any) -> Any:
        """Build the inner criterion from `cfg` for `task`, and read our flags from `cfg`."""
        criterion = super().build_criterion(cfg, task)  # type: ignore[misc]
        if (weight := cfg.moe_gate_loss_wt) is not None:
            weight = OPTIONS["losses.balance"].check(weight, "--moe-gate-loss-wt")
        criterion.gate_loss_weight = weight
        criterion.averages_layers = str(cfg.moe_gate_loss_combine_method) == "average"
        return criterion

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True, **options: Any
    ) -> tuple[Tensor, Any, dict[str, Any]]:
        """The inner criterion's loss on `sample`, plus the routers' losses.

        Args:
            model: Any model that holds `MoE` layers.
            sample: A batch from the task.
            reduce: Whether the loss is a sum. If not, each element gets an equal share of ours.
            options: Any other arguments of the inner criterion.

        Returns:
            The loss, the sample size, and the log for `reduce_metrics`.
        """
        layers = moe_layers_of(model)
        with own_layers.collecting(layers, self._has_loss) as collected:
            forward = super().forward  # type: ignore[misc]
            inner, sample_size, log = forward(model, sample, reduce, **options)
        zero = inner.new_zeros((), dtype=torch.float32)
        share = 1 / max(len(collected), 1) if self.averages_layers else 1
        gate = sum((report.balance_loss for _, report in collected), zero) * share * sample_size
        extra = (
            sum((self._weighted_losses(*call) for call in collected), zero) * share * sample_size
        )
        summed = inner.detach().sum()
        log.setdefault("sample_size", sample_size)
        log |= {
            "inner_loss": summed,
            "loss": summed + extra.detach(),
            "moe_gate_loss": gate.detach(),
        }
        is_part = {*layers} < {*self.logged_layers}
        log |= logs.summarize(collected, [*self.logged_layers] if is_part else layers)
        total, weight = inner + extra / inner.numel(), share * sample_size / inner.numel()
        own_layers.backpropagate_when_recomputed(total, collected, self._weighted_losses, weight)
        return total, sample_size, log

    def _balance_weight(self, layer: MoE) -> float:
        given = self.gate_loss_weight
        return layer.config.losses.balance if given is None else given

    def _has_loss(self, layer: MoE) -> bool:
        weights = vars(layer.config.losses) | {"balance": self._balance_weight(layer)}
        return any(weight for weight in weights.values() if not isinstance(weight, str))

    def _weighted_losses(self, layer: MoE, report: RouterReport) -> Tensor:
        return self._balance_weight(layer) * report.balance_loss + report.other_losses

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        """Log the inner criterion's metrics and the routers', from the logs of `forward`."""
        with metrics.aggregate(new_root=True) as stock:
            inner = [logs.of_inner_criterion(log) for log in logging_outputs]
            super().reduce_metrics(inner)  # type: ignore[misc]
        totals = logs.add_up(logging_outputs)
        logs.log_losses(stock, totals)
        logs.log_routing(totals)


@dataclass
class MoECrossEntropyConfig(GateLossConfig, cross_entropy.CrossEntropyCriterionConfig):
    """The flags of `moe_cross_entropy`."""


@unless_taken(register_criterion("moe_cross_entropy", dataclass=MoECrossEntropyConfig))
class MoECrossEntropyCriterion(WithGateLoss, cross_entropy.CrossEntropyCriterion):
    """`cross_entropy` plus the routers' losses."""


@dataclass
class MoELabelSmoothedConfig(GateLossConfig, smoothed.LabelSmoothedCrossEntropyCriterionConfig):
    """The flags of `moe_label_smoothed_cross_entropy`."""


@unless_taken(
    register_criterion("moe_label_smoothed_cross_entropy", dataclass=MoELabelSmoothedConfig)
)
class MoELabelSmoothedCrossEntropyCriterion(
    WithGateLoss, smoothed.LabelSmoothedCrossEntropyCriterion
):
    """`label_smoothed_cross_entropy` plus the routers' losses."""


@dataclass
class MoEAdaptiveLossConfig(GateLossConfig, adaptive_loss.AdaptiveLossConfig):
    """The flags of `moe_adaptive_loss`."""


@unless_taken(register_criterion("moe_adaptive_loss", dataclass=MoEAdaptiveLossConfig))
class MoEAdaptiveLoss(WithGateLoss, adaptive_loss.AdaptiveLoss):
    """`adaptive_loss` plus the routers' losses."""


def register_moe_criterion(name: str) -> type:
    """Give a registered fairseq criterion the twin `moe_<name>`, which adds the routers' losses.

    Args:
        name: What `fairseq.criterions.register_criterion` was given.

    Returns:
        The twin's class. A second call returns the same one.

    Raises:
        ConfigError: No criterion has this name, or it has the routers' losses already.
    """
    registry = criterions.CRITERION_REGISTRY
    if name not in registry:
        hint = suggest(str(name), registry)
        raise ConfigError(f"no fairseq criterion is registered as {name!r}: {hint}")
    if issubclass(stock := registry[name], WithGateLoss):
        raise ConfigError(f"the criterion {name!r} has the routers' losses: use it as it is")
    if f"moe_{name}" not in registry:
        if config := criterions.CRITERION_DATACLASS_REGISTRY.get(name):
            config = make_dataclass(f"MoE{config.__name__}", [], bases=(GateLossConfig, config))
        made = type(f"MoE{stock.__name__}", (WithGateLoss, stock), {"__module__": __name__})
        register_criterion(f"moe_{name}", dataclass=config)(made)
    twin: type = registry[f"moe_{name}"]
    return twin


for _criterion in CRITERIA:
    register_moe_criterion(_criterion)
