"""fairseq's trainer under expert or tensor parallelism."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq import models
from fairseq.file_io import PathManager

from moe_fairseq.checkpoint import gathering
from moe_fairseq.compat import hooks
from moe_fairseq.generation.lockstep import in_lockstep
from moe_fairseq.training import refusals
from moe_fairseq.training.trainer import MoETrainer
from moe_layers.parallel.groups import size_of
from moe_layers.parallel.shard import shard_of, split_parameters
from moe_layers.training.gradients import sync_replicas, total_norm

logger = logging.getLogger(__name__)


class SplitExpertsTrainer(MoETrainer):
    """Reduces, clips, saves and loads experts that are split over ranks."""

    def __init__(
        self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: Any = None
    ) -> None:
        if messages := [*refusals.of_split_training(cfg, model, criterion)]:
            refusals.refuse([*messages, *refusals.of_training(cfg, model, criterion)])
        self.groups = refusals.groups_of(model)
        self._in_step = False
        self._lockstep = contextlib.ExitStack()
        self._whole: dict[str, Any] = {}
        for parameter in split_parameters(model):
            # fairseq then neither reduces these nor counts them in its norm: we do both.
            vars(parameter)["expert"] = True
        cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
        if cfg.common.fp16_scale_window is None and len(cfg.optimization.update_freq) == 1:
            batches = self.groups.data_size * cfg.optimization.update_freq[0]
            # fairseq's formula, which would count tensor-parallel ranks as data-parallel ones.
            cfg.common.fp16_scale_window = max(2**14 // batches, 1)
        super().__init__(cfg, task, model, criterion, quantizer)

    @property
    def data_parallel_world_size(self) -> int:
        """Tensor-parallel ranks share a batch, so they count as one data-parallel rank."""
        return self.groups.data_size

    @property
    def data_parallel_rank(self) -> int:
        """Which share of the batches this rank reads."""
        return self.groups.data_rank

    @property
    def data_parallel_process_group(self) -> Any:
        """One rank for each share of the batches."""
        return self.groups.data

    @property
    def is_data_parallel_master(self) -> bool:
        """True on rank 0 alone, which writes the checkpoints."""
        return dist.get_rank() == 0

    @property
    def use_distributed_wrapper(self) -> bool:
        """Always: tensor-parallel ranks need it even with one data-parallel rank."""
        return True

    @property
    def model(self) -> Any:
        """The model in DDP over all ranks, which keeps tensor-parallel replicas bitwise equal."""
        if self._wrapped_model is None:  # type: ignore[has-type]
            self._wrapped_model = models.DistributedFairseqModel(
                self.cfg.distributed_training, self._model, self.groups.world, self.device
            )
        return self._wrapped_model

    def _build_optimizer(self) -> None:
        super()._build_optimizer()
        hooks.expert_gradients(self._optimizer, sync_replicas)

    def _clip(self, clip_norm: float) -> Any:
        """An overflow on any rank makes this norm infinite on all, and so all skip the step."""
        # In half precision the optimizer has fp32 copies of the parameters, in the same order.
        pairs = list(zip(self.optimizer.params, self.trained_parameters(), strict=True))
        split = {own: one.groups for own, p in pairs if (one := shard_of(p)) and one.is_split}
        if any(own.grad is not None for own, _ in pairs if own not in split):
            return self.optimizer.clip_grad_norm(
                clip_norm, lambda dense_norm: total_norm(dense_norm.float().square(), split)
            )
        # fairseq takes the norm for 0 if only its "experts" have gradients, and asks no further.
        for own in split:
            del vars(own)["expert"]
        try:
            return self.optimizer.clip_grad_norm(
                clip_norm, lambda local: total_norm(torch.zeros_like(local), split)
            )
        finally:
            for own in split:
                vars(own)["expert"] = True

    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Any:
        """As `MoETrainer`'s, but out of memory is fatal: the other ranks would wait for ever."""
        self._in_step = True
        try:
            logged = super().train_step(samples, raise_oom=True)
        finally:
            self._in_step = False
        if size_of(self.groups.tensor) > 1:
            # fairseq's clocks agree over data ranks alone, and --stop-time-hours must stop all.
            seconds = torch.tensor(self._local_cumulative_training_time(), device=self.device)
            dist.all_reduce(seconds, dist.ReduceOp.MAX, self.groups.world)
            self._cumulative_training_time = seconds.item()
        return logged

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        """fairseq's logged values for `sample`. Out of memory is fatal here too.

        The task may run a beam search, which ends at another time on each rank.
        """
        with self._lockstep:
            self._lockstep.enter_context(in_lockstep(self.get_model()))
            return super().valid_step(sample, raise_oom=True)

    def _aggregate_logging_outputs(self, *arguments: Any, **options: Any) -> Any:
        self._lockstep.close()  # slower ranks need this one's experts, before it waits for them
        return super()._aggregate_logging_outputs(*arguments, **options)

    def consolidate_optimizer(self) -> None:
        """Gather the experts. All ranks call it before a save; in a step, only a crashed one."""
        if not self._in_step:
            super().consolidate_optimizer()
            scratch = Path(self.cfg.checkpoint.save_dir)
            self._whole = gathering.gather(super().state_dict(), self, scratch)

    def state_dict(self) -> dict[str, Any]:
        """The full state that `consolidate_optimizer` has gathered on rank 0."""
        if not self._whole:
            raise RuntimeError("the experts are split: every rank must call consolidate_optimizer")
        return self._whole

    def save_checkpoint(self, filename: str, extra_state: dict[str, Any]) -> Any:
        """Write the gathered state and `extra_state` to `filename`. A crashed rank writes none."""
        if self._in_step:
            logger.warning("%s is not written: this rank holds only some of the experts", filename)
            return None
        try:
            return super().save_checkpoint(filename, extra_state)
        finally:
            self._whole = {}  # which frees the scratch files, before fairseq copies the checkpoint

    def _read_checkpoint(self, read: Callable[..., Any], path: str, **options: Any) -> Any:
        """Each rank reads only its own experts."""
        return self.checkpoint_ranks.run(
            lambda: gathering.load_shard(PathManager.get_local_path(path), self)
        )
