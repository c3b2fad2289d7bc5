"""What our layers do once a step: update the balancing bias, advance the indexers, and report."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import get_model_config

from moe_layers import update_balance
from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.monitoring.step_log import StepLog
from moe_layers.routing.router import Router
from moe_megatron.config.attention.layers import indexed_layers
from moe_megatron.config.translate import expert_counts
from moe_megatron.training import indexers
from moe_megatron.training.losses import logged_layers


def stock_globals() -> Any:
    """`megatron.training.global_vars` if a stock script is running, and otherwise None."""
    module = sys.modules.get("megatron.training.global_vars")
    return module if getattr(module, "_GLOBAL_ARGS", None) else None


def _stock_step(stock: Any) -> int:
    """The one that is ending, from 1. Since 0.21 it is no longer counted in the arguments."""
    if state := getattr(stock, "get_train_state", lambda: None)():
        return int(state.iteration) + 1
    return int(getattr(stock.get_args(), "curr_iteration", 0)) + 1


def counts_of(layers: list[Any]) -> dict[int, int]:
    """The number of experts of these `FusedMoELayer`s, by their rows in logs."""
    return dict(sorted((layer.log_index, layer.moe.config.num_experts) for layer in layers))


def counts_of_all_stages(layers: list[Any]) -> dict[int, int]:
    """`counts_of`, for the whole pipeline. Every rank must call it."""
    stages = on_every_rank(lambda: counts_of(layers))
    return dict(sorted(item for stage in stages for item in stage.items()))


def _names_in_log(indices: list[int], config: Any) -> list[int]:
    """MoE layers count from 1. Where only the spec knows which they are, all layers count."""
    every = [*expert_counts(config), *range(config.num_layers, logged_layers(config))]
    is_plain = not config.is_hybrid_model and set(indices) <= set(every)
    return [every.index(index) + 1 if is_plain else index + 1 for index in indices]


def routing_record(
    layers: list[Any], counts: dict[int, int], config: Any, microbatches: int, group: Any = None
) -> dict[str, Any]:
    """The routing of the step that has just ended. Every rank of `group` must call it.

    Args:
        layers: This rank's `FusedMoELayer`s.
        counts: The number of experts of each MoE layer within `group`, by index.
        config: Megatron's `TransformerConfig`.
        microbatches: The step's, over all data-parallel ranks.
        group: The ranks to sum over; by default all.

    Returns:
        `balance_loss`, `tokens_per_expert`, `dropped` and `backend`, as in the metrics file.
    """
    totals = torch.zeros(logged_layers(config), 3 + max(counts.values())).double().cuda()
    for layer in layers:
        totals[layer.log_index, : 3 + layer.moe.config.num_experts] += layer.take_totals()
    dist.all_reduce(totals, group=group)
    totals = totals.cpu()
    balance, dropped, choices = totals[list(counts), :3].mean(0).tolist()
    record = {
        "balance_loss": balance / microbatches,
        "tokens_per_expert": [
            totals[index, 3 : 3 + count].long().tolist() for index, count in counts.items()
        ],
        "dropped": dropped / max(choices, 1),
    }
    if layers:
        record["backend"] = layers[0].moe.experts.backend(config.params_dtype)
    return record


class StepEnd:
    """Wraps `finalize_model_grads_func`, which Megatron calls once at each step's end.

    Attributes:
        is_on_every_stage: Whether pipeline stages without our layers have it too. Our spec sees to
            that. Otherwise no collective may span the stages, and each reports its own layers.
    """

    is_on_every_stage = False

    def __init__(self, finalize: Callable[..., None]) -> None:
        self._finalize = finalize
        self._log: StepLog | None = None
        self._counts: dict[int, int] | None = None
        self.of_indexers: dict[str, float] = {}  # the last step's metrics

    def __call__(self, chunks: list[torch.nn.Module], *arguments: Any, **options: Any) -> None:
        self._finalize(chunks, *arguments, **options)
        model = torch.nn.ModuleList(chunks)
        config, is_dense = get_model_config(chunks[0]), False
        if indexed_layers(config):
            self.of_indexers, is_dense = indexers.end_step(model, config)
            self._report_indexers(stock_globals())
        for router in (one for one in model.modules() if isinstance(one, Router)):
            is_frozen = is_dense or getattr(router, "frozen_expert_bias", False)
            if is_frozen and router.balancing is not None:
                router.balancing.own_load.zero_()  # an even load moves no bias
        update_balance(model)
        if stock := stock_globals():
            layers = [one for one in model.modules() if hasattr(one, "take_totals")]
            if layers or self.is_on_every_stage:
                self._report(layers, config, stock)

    def _report_indexers(self, stock: Any) -> None:
        if not stock or dist.get_rank() != dist.get_world_size() - 1:
            return
        args, writer = stock.get_args(), stock.get_tensorboard_writer()
        step = _stock_step(stock)
        for name, value in self.of_indexers.items() if writer else ():
            writer.add_scalar(f"moe/{name}", value, step)
        if wandb := stock.get_wandb_writer():
            wandb.log({f"moe/{name}": value for name, value in self.of_indexers.items()}, step)
        if step % args.log_interval == 0:
            figures = (f"{name}: {value:.4f}" for name, value in self.of_indexers.items())
            print(f"moe-layers: step {step} |", " | ".join(figures), flush=True)

    def _report(self, layers: list[Any], config: Any, stock: Any) -> None:
        group = dist.group.WORLD if self.is_on_every_stage else layers[0].pg_collection.tp_dp_cp
        if self._counts is None:
            self._counts = (counts_of_all_stages if self.is_on_every_stage else counts_of)(layers)
        if not (counts := self._counts):
            return
        microbatches = get_num_microbatches() * stock.get_args().data_parallel_size
        record = routing_record(layers, counts, config, microbatches, group)
        if dist.get_rank(group) == dist.get_world_size(group) - 1:  # Megatron's writers are there
            self._log = self._log or StepLog(
                None,
                stock.get_tensorboard_writer(),
                _names_in_log(list(counts), config),
                stock.get_wandb_writer(),
            )
            self._log.write(record | {"step": _stock_step(stock)})
