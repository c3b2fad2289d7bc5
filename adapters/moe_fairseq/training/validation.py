"""`valid_loss`, for `--moe-eval-every` and `--moe-keep-checkpoints`.

fairseq's own validation has no step 0, rounds its loss, and counts the routers' losses in it.
"""

import functools
import statistics
from typing import Any

import torch
import torch.distributed as dist
from fairseq import utils
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from moe_fairseq.config import flags
from moe_fairseq.data import blend, held_out
from moe_fairseq.model.stacks import moe_layers_of
from moe_layers.options import ConfigError

_TASKS = (LanguageModelingTask, TranslationTask, TranslationMultiSimpleEpochTask)


class Validation:
    """Scores all held-out tokens of a `trainer`'s task, and knows at which steps to do so."""

    def __init__(self, trainer: Any) -> None:
        cfg, self._trainer = trainer.cfg, trainer
        self._every = flags.read(cfg.model, "moe_eval_every")
        self._keeps = flags.read(cfg.model, "moe_keep_checkpoints")
        self._last = flags.read(cfg.model, "moe_total_steps") or cfg.optimization.max_update
        self._saves = cfg.checkpoint.save_interval_updates
        self._scored: dict[int, float] = {}  # the latest step alone
        decoder = getattr(trainer.get_model(), "decoder", None)
        has_logits = getattr(decoder, "adaptive_softmax", None) is None
        if (self._every or self._keeps) and not (has_logits and isinstance(trainer.task, _TASKS)):
            raise ConfigError(
                "--moe-eval-every and --moe-keep-checkpoints need a language model or a "
                "translation model, without an adaptive softmax: use fairseq's "
                "--validate-interval-updates and --keep-interval-updates"
            )

    def may_be_best(self, step: int) -> bool:
        """Whether the save at `step` competes: an early stop must not change which is the best."""
        is_regular = self._saves > 0 and step % self._saves == 0
        return bool(self._keeps and step and (is_regular or step == self._last))

    def loss_at(self, step: int) -> float | None:
        """The loss, if `step` is the last that was scored."""
        return self._scored.get(step)

    def if_due(self, step: int) -> dict[str, Any]:
        """The fields for the line of `step`, or none. Every rank must call it."""
        is_asked = self._every and (step % self._every == 0 or step == self._last)
        if step in self._scored or not (is_asked or self.may_be_best(step)):
            return {}
        losses, weights = [*map(self._loss, self._corpora)], blend.weights_of(self._trainer.cfg)
        self._scored = {step: statistics.fmean(losses, [*weights.values()] or None)}
        each = {"valid_losses": dict(zip(weights, losses, strict=True))} if weights else {}
        return {"valid_loss": self._scored[step]} | each

    @functools.cached_property
    def _corpora(self) -> list[list[held_out.Batch]]:
        cfg, task, model = self._trainer.cfg, self._trainer.task, self._trainer.get_model()
        if isinstance(task, LanguageModelingTask):
            folders = utils.split_paths(cfg.task.data)[: len(blend.weights_of(cfg)) or 1]
            return [held_out.of_text(cfg, task, folder) for folder in folders]
        has_capacity = any(layer.config.capacity for layer in moe_layers_of(model))
        return [held_out.of_pairs(cfg, task, model, has_capacity)]

    @torch.no_grad()
    def _loss(self, batches: list[held_out.Batch]) -> float:
        trainer = self._trainer
        if not batches:
            raise ConfigError("no held-out example fits the model: hold out shorter ones")
        rank, ranks = trainer.data_parallel_rank, trainer.data_parallel_world_size
        model, pad = trainer.get_model().eval(), trainer.task.target_dictionary.pad()
        sums = torch.zeros(2, dtype=torch.float64, device=trainer.device)
        for at in range(rank, len(batches) + rank, ranks):
            # A rank without a batch runs one too, since the others may need its experts.
            batch = batches[at % len(batches)]()
            batch = utils.move_to_cuda(batch) if trainer.cuda else batch
            logits, targets = model(**batch["net_input"])[0].float(), batch["target"]
            if at < len(batches):
                # On a CPU, `cross_entropy` rounds away part of a large vocabulary's tail.
                losses = logits.logsumexp(2) - logits.gather(2, targets[..., None])[..., 0]
                is_real = targets != pad
                sums += torch.stack([losses.where(is_real, 0).double().sum(), is_real.sum()])
        if ranks > 1:
            dist.all_reduce(sums, group=trainer.data_parallel_process_group)
        return float(sums[0] / sums[1])
