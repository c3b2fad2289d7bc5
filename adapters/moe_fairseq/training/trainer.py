"""fairseq's trainer for models with our layers. See `split_trainer.py` for split experts."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from fairseq import checkpoint_utils, metrics
from fairseq.criterions import masked_lm, sentence_prediction, sentence_ranking
from fairseq.logging import progress_bar
from fairseq.trainer import Trainer
from torch import nn

from moe_fairseq.checkpoint import retention
from moe_fairseq.checkpoint.failures import explaining_full_disk, refuse_damaged
from moe_fairseq.checkpoint.flat_state import unflatten
from moe_fairseq.checkpoint.shadows import drop_shadows
from moe_fairseq.checkpoint.waiting import CheckpointRanks
from moe_fairseq.compat import hooks
from moe_fairseq.config import flags
from moe_fairseq.data import blend
from moe_fairseq.model.architectures import moe_layers_of
from moe_fairseq.model.attention import indexer_losses
from moe_fairseq.training import logs, refusals
from moe_fairseq.training.criteria import WithGateLoss
from moe_fairseq.training.validation import Validation
from moe_layers import Groups
from moe_layers.checkpoint.model_state import layout_of
from moe_layers.convert.formats.fairseq import LAYOUT_KEY
from moe_layers.monitoring.gradient_dump import Piece, save_pieces
from moe_layers.monitoring.route_replay import RouteReplay
from moe_layers.monitoring.step_log import StepLog, describe_speed, open_tensorboard, open_wandb
from moe_layers.monitoring.stop_file import stop_requested
from moe_layers.options import ConfigError
from moe_layers.parallel.shard import shard_of, split_parameters
from moe_layers.training.balance import not_counting, update_balance
from moe_layers.training.indexers import advance_indexers, indexers_in, train_indexers_alone

logger = logging.getLogger(__name__)

_FP32_WEIGHT = "fp32_weight"  # a key in the optimizer's state of each parameter
# Their loss is a sum over masked tokens or sentences, not over all tokens.
_PER_SAMPLE = (
    masked_lm.MaskedLmLoss,
    sentence_prediction.SentencePredictionCriterion,
    sentence_ranking.SentenceRankingCriterion,
)


def _not_counting_dummies(train_step: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    def step(*arguments: Any, ignore_grad: bool = False, **options: Any) -> Any:
        with not_counting(model) if ignore_grad else contextlib.nullcontext():
            loss, size, log = train_step(*arguments, ignore_grad=ignore_grad, **options)
        if ignore_grad:
            size, log = size * 0, {key: value * 0 for key, value in log.items()}
        return loss, size, log

    return step


def gradient_pieces(model: nn.Module, scale: float) -> list[Piece]:
    """This rank's gradients times `scale`, each with its place in the unsplit `model`."""
    shards, pieces = split_parameters(model), []
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            continue
        grad = parameter.grad.float() * scale
        if parameter not in shards:
            pieces.append(Piece(name, grad.shape, (), grad))
            continue
        for here, there in shards[parameter].pieces():
            pieces.append(Piece(name, shards[parameter].whole_shape, there, grad[here]))
    return pieces


def _path(name: str | None) -> Path | None:
    return Path(name) if name else None


def _wandb(cfg: Any) -> Any:
    """What logs to the run that fairseq's progress bar starts, or that it finds under way."""
    if folder := _path(flags.read(cfg.model, "moe_wandb_dir")):
        run = open_wandb(cfg.common.wandb_project, folder)
        cfg.common.wandb_project = run.project  # fairseq takes no entity
        hooks.resumed_wandb_config(run.config)
    return progress_bar.wandb if cfg.common.wandb_project else None


def _step_log(cfg: Any, ranks: int) -> StepLog:
    folder = _path(cfg.common.tensorboard_logdir)
    tensorboard = open_tensorboard(folder / "moe") if folder else None
    return StepLog(
        _path(flags.read(cfg.model, "moe_metrics_file")), tensorboard, wandb=_wandb(cfg),
        flops_per_token=flags.read(cfg.model, "moe_flops_per_token"), devices=ranks,
    )  # fmt: skip


class MoETrainer(Trainer):
    """Refuses what would train MoE layers wrongly, updates the balancing bias, and logs steps."""

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        refusals.refuse(refusals.of_any_twin(cfg, model))
        if moe_layers_of(model):
            refusals.refuse(refusals.of_training(cfg, model, criterion))
            # The optimizer's state must be per tensor, to be resharded for any parallel layout.
            cfg.common.fp16_no_flatten_grads = True
        if isinstance(criterion, WithGateLoss):
            criterion.logged_layers = (*moe_layers_of(model),)
        super().__init__(cfg, task, model, criterion, quantizer)
        ranks = cfg.distributed_training.distributed_world_size if dist.is_initialized() else 1
        self.checkpoint_ranks = CheckpointRanks(ranks)
        # A user's layers may have no groups, and their balancing biases must still move alike.
        self._all_ranks = Groups(world=dist.group.WORLD if ranks > 1 else None)
        self._validation = Validation(self)
        is_first = cfg.distributed_training.distributed_rank == 0
        self._step_log = _step_log(cfg, ranks) if is_first else None
        self._record: dict[str, Any] = {}  # of the step under way
        self._stop_file = _path(flags.read(cfg.model, "moe_stop_file"))
        dump = _path(flags.read(cfg.model, "moe_gradients_dir"))
        self._replay = RouteReplay(model, dump) if dump else None
        self._indexers = indexers_in(model)
        indexer_losses.watch(criterion, model)

    def _build_ema(self) -> None:
        super()._build_ema()
        if self._ema:  # an attention layout and a count of steps cannot be averaged
            state, ends = self.get_model().state_dict(), (".layout", ".indexer.step")
            self._ema.skip_keys.update(key for key in state if key.endswith(ends))

    def state_dict(self) -> dict[str, Any]:
        """fairseq's state plus its fp32 master weights, which it would rebuild from half ones."""
        state: dict[str, Any] = super().state_dict()
        if (moments := state.get("last_optimizer_state")) and self._fp32_weights():
            moments["state"] = {
                index: moments["state"].get(index, {}) | {_FP32_WEIGHT: weight.detach()}
                for index, weight in enumerate(self._fp32_weights())
            }
        return state

    def _fp32_weights(self) -> list[Any]:
        weights = getattr(self.optimizer, "fp32_params", None)
        # `composite` has no state of its own to keep them in.
        return (
            weights
            if isinstance(weights, list) and hasattr(self.optimizer.optimizer, "state")
            else []
        )

    def trained_parameters(self) -> list[nn.Parameter]:
        """The model's and the criterion's, in the optimizer's order."""
        parameters = chain(self.get_model().parameters(), self.get_criterion().parameters())
        return [parameter for parameter in parameters if parameter.requires_grad]

    def whole_shapes(self) -> list[tuple[int, ...]]:
        """The shapes that `trained_parameters` have in a checkpoint."""
        return [
            shard.whole_shape if (shard := shard_of(parameter)) else tuple(parameter.shape)
            for parameter in self.trained_parameters()
        ]

    def run_save(self, save: functools.partial[Any]) -> Any:
        """Call fairseq's `save` on every rank, and return its result once rank 0 has finished."""
        explaining = explaining_full_disk(self.cfg.checkpoint.save_dir)
        if flags.read(self.cfg.model, "moe_keep_checkpoints"):
            save = functools.partial(self._save_and_prune, save)
        return self.checkpoint_ranks.run(explaining(save))

    def _save_and_prune(self, save: functools.partial[Any]) -> Any:
        saving, step, score = self.cfg.checkpoint, self.get_num_updates(), save.keywords["val_loss"]
        if saving.best_checkpoint_metric == "loss":
            nats = self._validation.loss_at(step)
            score = nats and nats / math.log(2)  # in bits, as earlier saves have it
        competes = self._validation.may_be_best(step) and score is not None and math.isfinite(score)
        result = save(val_loss=score if competes else None)
        if self.should_save_checkpoint_on_current_rank and not saving.no_save:
            count = flags.read(self.cfg.model, "moe_keep_checkpoints")
            retention.keep_last(count, self, save.keywords["epoch_itr"])
        return result

    def get_train_iterator(self, *arguments: Any, **options: Any) -> Any:
        """fairseq's batches for its own arguments, or those of `--moe-blend`."""
        if not blend.weights_of(self.cfg):
            return super().get_train_iterator(*arguments, **options)
        return blend.batches_of(
            self.cfg, self.task, self.data_parallel_rank, self.data_parallel_world_size
        )

    def save_checkpoint(self, filename: str, extra_state: dict[str, Any]) -> Any:
        """Write the state and `extra_state` to `filename`, and return what fairseq's trainer does.

        The position in the data counts all ranks' batches, so that their number may change.
        """
        if place := extra_state.get("train_iterator"):
            place["iterations_in_epoch"] *= self.data_parallel_world_size
        layout = {LAYOUT_KEY: layout_of(self.get_model())}
        return super().save_checkpoint(filename, extra_state | layout)

    def _read_checkpoint(self, read: Callable[..., Any], path: str, **options: Any) -> Any:
        state = read(path, **options)
        trained = nn.ModuleList([self.get_model(), self.get_criterion()])
        drop_shadows(state.get("last_optimizer_state"), trained)
        if self.cfg.common.fp16_no_flatten_grads:
            unflatten(state.get("last_optimizer_state"), self.whole_shapes())
        return state

    def load_checkpoint(self, filename: str, *arguments: Any, **options: Any) -> Any:
        """Resume from `filename`, with fairseq's other arguments.

        Returns:
            The checkpoint's extra state, or None if there is no such file.
        """
        is_first = self.cfg.distributed_training.distributed_rank == 0
        self.checkpoint_ranks.run(lambda: refuse_damaged(Path(filename)) if is_first else None)
        read = functools.partial(self._read_checkpoint, checkpoint_utils.load_checkpoint_to_cpu)
        try:
            with hooks.sharded_load(read):
                extra_state = super().load_checkpoint(filename, *arguments, **options)
        except Exception as error:
            # fairseq buries the reason under "ensure that the architectures match".
            if isinstance(error.__context__, ConfigError):
                raise error.__context__ from None
            raise
        if extra_state:
            for weight in self._fp32_weights():
                weight.data.copy_(
                    self.optimizer.optimizer.state[weight].pop(_FP32_WEIGHT, weight.data)
                )
        # Without this key the stock trainer wrote it, which counts one rank's batches.
        if extra_state and LAYOUT_KEY in extra_state:
            place = extra_state["train_iterator"]
            place["iterations_in_epoch"], again = divmod(
                place["iterations_in_epoch"], self.data_parallel_world_size
            )
            if again:
                logger.warning(
                    "moe-layers: %d batches are repeated, to give each rank as many", again
                )
        return extra_state

    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Any:
        """One optimizer step, the update of the balancing bias, and any validation that is due.

        At an epoch's end a rank may get a dummy batch. If that is its last microbatch, fairseq
        forgets the sizes of the real ones but keeps their gradients. So dummies go first, and count
        for nothing.

        Args:
            samples: The step's microbatches. An empty one stands for a dummy.
            raise_oom: Whether running out of memory is an error rather than a skipped step.

        Returns:
            fairseq's logged values, or None if the step was skipped.
        """
        self._step_lr = self.get_lr()
        model, before = self.get_model(), self.get_num_updates()
        if not before and (validated := self._validation.if_due(0)) and self._step_log:
            self._step_log.write_start(validated)
            self._log_progress(validated, {})
        if self._step_log:
            self._step_log.begin_step()
        with contextlib.ExitStack() as stack:
            if self._is_dense_stage():
                stack.enter_context(not_counting(model))
            if not all(samples):
                step = _not_counting_dummies(self.task.train_step, model)
                stack.enter_context(hooks.dummy_batches(self.task, step))
            logged = super().train_step(sorted(samples, key=bool), raise_oom)
        update_balance(model, self._all_ranks)
        if self.get_num_updates() > before:
            advance_indexers(model)
            self._end_step()
        if stop_requested(self._stop_file) and self.get_num_updates():
            self.cfg.optimization.max_update = self.get_num_updates()  # the loop reads it next
            # A beam search before the save could outlast the job's grace time.
            if not self._validation.may_be_best(self.get_num_updates()):
                self.cfg.dataset.disable_validation |= bool(flags.read(self.cfg.task, "eval_bleu"))
        return logged

    def _end_step(self) -> None:
        """Validate the model as a checkpoint would hold it, and write the step's line."""
        with self._step_log.paused() if self._step_log else contextlib.nullcontext():
            validated = self._validation.if_due(self.get_num_updates())
        record, self._record = self._record, {}
        if self._step_log and record:
            self._log_progress(validated, self._step_log.write(record | validated))

    def _log_progress(self, validated: dict[str, Any], speed: dict[str, float]) -> None:
        step, last = self.get_num_updates(), self.cfg.optimization.max_update
        is_due = step % self.cfg.common.log_interval == 0 or step == last
        if validated or (is_due and "tflops_per_device" in speed):
            loss = f"valid_loss {validated['valid_loss']:.4f}" if validated else ""
            logger.info(" | ".join(filter(None, [f"step {step}", loss, describe_speed(speed)])))

    def _is_dense_stage(self) -> bool:
        return any(indexer.is_dense for indexer in self._indexers)

    def clip_grad_norm(self, clip_norm: float) -> Any:
        """Clip the gradients to `clip_norm` (0: do not), and return their norm before that."""
        if self._is_dense_stage():
            train_indexers_alone(nn.ModuleList([self.get_model(), self.get_criterion()]))
        if folder := flags.read(self.cfg.model, "moe_gradients_dir"):
            # The half-precision optimizers put off their scaling.
            scale = getattr(self.optimizer, "_multiply_factor", 1.0)
            pieces = gradient_pieces(self.get_model(), scale)
            rank = self.cfg.distributed_training.distributed_rank
            save_pieces(Path(folder), self.get_num_updates() + 1, rank, pieces)
        if self._replay:
            step, rank = self.get_num_updates() + 1, self.cfg.distributed_training.distributed_rank
            self._replay.end_step(step, rank)
        return self._clip(clip_norm)

    def _clip(self, clip_norm: float) -> Any:
        return super().clip_grad_norm(clip_norm)

    def _all_gather_list_sync(
        self, logging_outputs: list[dict[str, Any]], *extras: Any, ignore: bool = False
    ) -> Any:
        """The layers' entries are summed apart: they would overflow `--all-gather-list-size`."""
        if not (logging_outputs and isinstance(self.get_criterion(), WithGateLoss)):
            return super()._all_gather_list_sync(logging_outputs, *extras, ignore=ignore)
        rest, of_layers = zip(*map(logs.split, logging_outputs), strict=True)
        gathered, totals = super()._all_gather_list_sync([*rest], *extras, ignore=ignore)
        if of_layers[0]:
            (sums,), _ = self._fast_stat_sync_sum([*of_layers], ignore=ignore)
            gathered[0] |= sums
        return gathered, totals

    def _reduce_and_log_stats(
        self, logging_outputs: list[dict[str, Any]], sample_size: Any, grad_norm: Any = None
    ) -> Any:
        if self._indexers:
            for key, mean in indexer_losses.means_of(logs.add_up(logging_outputs)).items():
                metrics.log_scalar(key, mean, round=4)
        if isinstance(self.get_criterion(), WithGateLoss):
            refusals.refuse(refusals.of_logs(self.cfg, logging_outputs))
        if self._step_log and grad_norm is not None:  # validation has no norm
            totals = logs.add_up(logging_outputs)
            if totals.get("ntokens") and "loss" in totals:  # a user's criterion may lack them
                self._record = self._step_record(totals, grad_norm)
        return super()._reduce_and_log_stats(logging_outputs, sample_size, grad_norm)

    def _step_record(self, totals: dict[str, Any], grad_norm: Any) -> dict[str, Any]:
        cross_entropy = totals.get("nll_loss", totals.get("inner_loss", totals["loss"]))
        count = totals[
            "sample_size" if isinstance(self.get_criterion(), _PER_SAMPLE) else "ntokens"
        ]
        record = {
            "step": self.get_num_updates(),
            "loss": float(cross_entropy) / max(float(count), 1),
            "grad_norm": float(grad_norm),
            "lr": self._step_lr,
            "tokens": int(totals["ntokens"]),
        }
        layers = moe_layers_of(self.get_model())
        if layers and isinstance(self.get_criterion(), WithGateLoss):
            experts = layers[0].experts
            combined = 1 if self.get_criterion().averages_layers else len(layers)
            record |= {
                "balance_loss": float(totals["moe_gate_loss"] / totals["sample_size"]) / combined,
                "tokens_per_expert": [
                    load[: layer.config.num_experts]
                    for layer, load in zip(layers, totals["moe_loads"].long().tolist(), strict=True)
                ],
                "layers": [name for name, one in self.get_model().named_modules() if one in layers],
                "dropped": float(totals["moe_dropped"] / max(totals["moe_layer_calls"], 1)),
                "backend": experts.backend(layers[0].router.weight.dtype),
            }
        return record | indexer_losses.means_of(totals)
