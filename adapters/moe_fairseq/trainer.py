"""fairseq's trainer for our architectures. Stock models keep the stock one."""

from pathlib import Path
from typing import Any

from fairseq.trainer import Trainer

from moe_fairseq import flags, logs
from moe_fairseq.architectures import MoEModel, moe_layers_of
from moe_fairseq.criteria import WithGateLoss
from moe_layers.options import ConfigError
from moe_recipes.metrics import MetricsWriter


class MoETrainer(Trainer):
    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        if moe_layers_of(model) and not isinstance(criterion, WithGateLoss):
            raise ConfigError(
                f"--criterion {cfg.criterion._name} would leave out the balance loss: use "
                "moe_cross_entropy, moe_label_smoothed_cross_entropy or moe_adaptive_loss, or mix "
                "moe_fairseq.WithGateLoss into your own"
            )
        super().__init__(cfg, task, model, criterion, quantizer)
        path = flags.read(cfg.model, "moe_metrics_file")
        writes = path and cfg.distributed_training.distributed_rank == 0
        self._metrics = MetricsWriter(Path(path)) if writes else None

    def load_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().load_checkpoint(*arguments, **options)
        except Exception as error:
            # fairseq buries the reason under "ensure that the architectures match".
            if isinstance(error.__context__, ConfigError):
                raise error.__context__ from None
            raise

    def train_step(self, *arguments: Any, **options: Any) -> Any:
        self._step_lr = self.get_lr()
        return super().train_step(*arguments, **options)

    def _reduce_and_log_stats(
        self, logging_outputs: list[dict[str, Any]], sample_size: Any, grad_norm: Any = None
    ) -> Any:
        if self._metrics and grad_norm is not None:  # validation has no norm
            self._metrics.write(self._step_record(logs.add_up(logging_outputs), grad_norm))
        return super()._reduce_and_log_stats(logging_outputs, sample_size, grad_norm)

    def _step_record(self, totals: dict[str, Any], grad_norm: Any) -> dict[str, Any]:
        cross_entropy = totals.get("nll_loss", totals.get("inner_loss", totals["loss"]))
        record = {
            "step": self.get_num_updates(),
            "loss": float(cross_entropy) / float(totals["ntokens"]),
            "grad_norm": float(grad_norm),
            "lr": self._step_lr,
            "tokens": int(totals["ntokens"]),
        }
        if layers := moe_layers_of(self.get_model()):
            experts = layers[0].experts
            combined = 1 if self.get_criterion().averages_layers else len(layers)
            record |= {
                "balance_loss": float(totals["moe_gate_loss"] / totals["sample_size"]) / combined,
                "tokens_per_expert": totals["moe_loads"].long().tolist(),
                "backend": experts.backend(experts.w_in.dtype),
            }
        return record


def _choose_trainer(cls: type, *arguments: Any, **options: Any) -> Any:
    model = options.get("model", arguments[2] if len(arguments) > 2 else None)
    ours = (
        cls is Trainer
        and model is not None
        and any(isinstance(m, MoEModel) for m in model.modules())
    )
    return object.__new__(MoETrainer if ours else cls)


# fairseq-train has bound the name `Trainer` before it loads this plugin.
Trainer.__new__ = _choose_trainer
