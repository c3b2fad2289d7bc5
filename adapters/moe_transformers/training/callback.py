"""The indexers' two stages and their log, under `Trainer`."""

from typing import Any

from torch import nn
from transformers import TrainerCallback

from moe_layers import Indexer, advance_indexers
from moe_layers.options import ConfigError
from moe_layers.training.indexers import indexers_in, train_indexers_alone
from moe_transformers.training.indexer_losses import indexer_metrics


def _learns(indexer: Indexer) -> bool:
    return any(weight.requires_grad for weight in indexer.parameters())


class IndexerCallback(TrainerCallback):
    """Holds all other weights still in the dense stage, and counts the indexers' steps."""

    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if any(indexer.is_dense and not _learns(indexer) for indexer in indexers_in(model)):
            raise ConfigError(
                "the indexers are frozen in their dense stage, which would never end: let their "
                "weights require a gradient, or use dense_steps=0"
            )

    def on_pre_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if any(indexer.is_dense for indexer in indexers_in(model)):
            train_indexers_alone(model)

    def on_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if any(map(_learns, indexers_in(model))):
            advance_indexers(model)

    def on_log(
        self, _: Any, state: Any, *__: Any, model: nn.Module, logs: dict[str, float], **___: Any
    ) -> None:
        if "loss" in logs:
            metrics = indexer_metrics(model)
            logs.update(metrics)
            state.log_history[-1].update(metrics)


def callbacks_for(model: Any) -> list[TrainerCallback]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [IndexerCallback()] if any("indexer_losses" in vars(one) for one in modules) else []
