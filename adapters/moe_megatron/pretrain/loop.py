"""The training loop."""

import argparse
import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor

from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.monitoring.gradient_dump import save_pieces
from moe_layers.monitoring.route_replay import RouteReplay
from moe_layers.monitoring.step_log import StepLog, describe_speed, open_tensorboard, open_wandb
from moe_layers.monitoring.stop_file import stop_requested
from moe_megatron.checkpoint.integrity import explaining_full_disk
from moe_megatron.model.layer import FusedMoELayer
from moe_megatron.pretrain import arguments, saving, setup, vocabulary
from moe_megatron.pretrain.data import Batches, HeldOut
from moe_megatron.pretrain.gradients import gradient_pieces
from moe_megatron.training.main_grad import fuse_gradient_accumulation
from moe_megatron.training.step_end import counts_of_all_stages, routing_record


def _forward_step(
    batches: Iterator[dict[str, Tensor]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Any]:
    batch = next(batches)

    def loss_of(per_token: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        total, count = (per_token.float() * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
        return total, count.int(), {"sums": torch.stack([total.detach(), count]).double()}

    run = model.build_schedule_plan if return_schedule_plan else model
    names = ("labels", "loss_mask") if model.config.mtp_num_layers else ("labels",)
    targets = {name: batch[name] for name in names}
    return run(batch["tokens"], batch["position_ids"], batch.get("documents"), **targets), loss_of


class Run:
    """The model, optimizer and data for the result of `arguments.parse`, resumed if saved.

    Attributes:
        chunks: This rank's part of the model: one for each virtual pipeline stage.
        model: The only chunk, or else all of them in a `ModuleList`.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.config = args, arguments.transformer_config(args)
        setup.start_ranks(self.config)
        self.batches = Batches(args)
        validates = arguments.holds_out(args) and (args.eval_interval or args.keep_checkpoints)
        self.held_out = [HeldOut(args, one) for one in args.corpus or [None] if validates]
        self.chunks = setup.build_chunks(args, self.config)
        self.model: Any = torch.nn.ModuleList(self.chunks) if self.chunks[1:] else self.chunks[0]
        self.optimizer = setup.build_optimizer(args, self.config, self.chunks)
        self.moe_layers = [m for m in self.model.modules() if isinstance(m, FusedMoELayer)]
        for layer in self.moe_layers:  # without Apex, Megatron refuses its own flag for this
            fuse_gradient_accumulation(layer.moe)
        self._expert_counts = counts_of_all_stages(self.moe_layers)
        self.step = saving.resume(args, self.chunks, self.optimizer)
        vocabulary.mask_padding(self.model, args)
        self.schedule = setup.build_schedule(args, self.optimizer)
        self.schedule.step(self.step)
        parts = min(self.config.context_parallel_size, 2)
        self._replay = args.gradients_dir and RouteReplay(self.model, args.gradients_dir, parts)

    def backward(self) -> Tensor:
        """Leave the next step's gradients in the model. Returns [summed loss, tokens]."""
        self.step += 1
        # Dropout depends on the step and the rank's share alone, so a resumed run repeats it.
        share = (
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
            parallel_state.get_pipeline_model_parallel_rank(),
        )
        setup.seed_everything(hash((self.args.seed, self.step, *share)) % 2**31)
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        batches = [self.batches.of_step(self.step) for _ in self.chunks]
        return self._pass(batches, self.batches.per_rank, forward_only=False)

    def validate(self) -> dict[str, Any]:
        """The held-out loss, for the metrics file, if it is asked for. All ranks must call it."""
        if not self.held_out:
            return {}
        self.model.eval()
        losses = {}
        for data in self.held_out:
            with torch.no_grad():
                loss, tokens = self._pass([iter(data) for _ in self.chunks], data.per_rank, True)
            losses[data.corpus.name] = float(loss / tokens)
        self.model.train()
        mean = statistics.fmean(losses.values(), [data.corpus.weight for data in self.held_out])
        return {"valid_loss": mean} | ({"valid_losses": losses} if self.args.corpus else {})

    def _pass(self, batches: list[Any], microbatches: int, forward_only: bool) -> Tensor:
        reports = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=batches,
            model=self.chunks,
            num_microbatches=microbatches,
            seq_length=self.args.seq_length,
            micro_batch_size=self.args.micro_batch_size,
            forward_only=forward_only,
        )
        sums = sum((report["sums"] for report in reports), torch.zeros(2).double().cuda())
        dist.all_reduce(sums)
        return sums / self.config.tensor_model_parallel_size

    def train_step(self) -> dict[str, Any]:
        """Take one optimizer step. Returns its line of the metrics file."""
        loss, tokens = self.backward().tolist()
        if self._replay:
            self._replay.end_step(self.step, dist.get_rank())
            scale = 1 / self.optimizer.get_loss_scale().item()
            pieces = [one for chunk in self.chunks for one in gradient_pieces(chunk, scale)]
            save_pieces(self.args.gradients_dir, self.step, dist.get_rank(), pieces)
        lr = self.optimizer.param_groups[0]["lr"]
        _, grad_norm, _ = self.optimizer.step()
        if not math.isfinite(loss + float(grad_norm or 0)):
            raise FloatingPointError(
                f"the loss or the gradients of step {self.step} are not finite, and nothing is "
                "saved: lower the learning rate"
            )
        self.schedule.step(1)
        record = {
            "step": self.step,
            "loss": loss / tokens,
            "grad_norm": None if grad_norm is None else float(grad_norm),  # None: fp16 overflowed
            "lr": lr,
            "tokens": int(tokens),
        }
        of_indexers = getattr(self.config.finalize_model_grads_func, "of_indexers", {})
        return record | self._prediction_loss() | self._routing() | of_indexers

    def save(self, valid_loss: float | None = None) -> None:
        """Write this step's checkpoint, with its `valid_loss`. Every rank must call it."""
        for chunk in self.chunks if self.args.overlap_param_gather else ():
            chunk.start_param_sync(force_sync=True)  # otherwise the next forward pass gathers them
        saving.save(self.args, self.step, self.chunks, self.optimizer, valid_loss)

    def describe_exchange(self) -> str:
        """The time and size of the first MoE layer's last all-to-alls, for the progress line."""
        stats = self.moe_layers[0].last_stats if self.moe_layers else None
        if stats is None or not stats.bytes_sent:
            return ""
        sizes = {"exchange_mb": stats.bytes_sent}
        if self.moe_layers[0].moe.config.exchange.ranks_per_node:
            sizes["exchange_within_nodes_mb"] = stats.bytes_within_nodes
            sizes["exchange_between_nodes_mb"] = stats.bytes_between_nodes
        megabytes = (f" | {name} {size / 1e6:.3f}" for name, size in sizes.items())
        return f" | exchange_ms {1e3 * stats.exchange_seconds:.2f}" + "".join(megabytes)

    def _prediction_loss(self) -> dict[str, float]:
        """The mean over the depths of multi-token prediction, which one stage has."""
        if not (depths := self.config.mtp_num_layers):
            return {}
        logged: dict[str, Tensor] = {}
        MTPLossLoggingHelper.track_mtp_metrics(
            1 / self.batches.per_rank, self.step, None, None, logged
        )
        total = sum(float(logged.get(f"mtp_{depth + 1} loss", 0)) for depth in range(depths))
        return {"mtp_loss": max(on_every_rank(lambda: total)) / depths}

    def _routing(self) -> dict[str, Any]:
        if not self._expert_counts:
            return {}
        microbatches = self.args.global_batch_size // self.args.micro_batch_size
        return routing_record(self.moe_layers, self._expert_counts, self.config, microbatches)


def main(argv: Sequence[str] | None = None) -> None:
    """Train as the command line `argv` says (by default this process's)."""
    args = arguments.parse(argv)
    try:
        _train(args)
    except OSError as error:  # the metrics and the data's indices meet a full disk too
        with explaining_full_disk(Path(error.filename or args.save or ".")):
            raise


@contextlib.contextmanager
def _step_log(args: argparse.Namespace) -> Iterator[StepLog]:
    """Only rank 0 writes to it."""
    tensorboard = wandb = None
    if dist.get_rank() == 0 and args.tensorboard_dir:
        tensorboard = open_tensorboard(args.tensorboard_dir)
    if dist.get_rank() == 0 and args.wandb_project:
        folder = args.wandb_save_dir or args.save or Path()
        shown = {k: v for k, v in vars(args).items() if isinstance(v, int | float | str | list)}
        wandb = open_wandb(args.wandb_project, folder, shown)
    with wandb or contextlib.nullcontext():
        yield StepLog(
            args.metrics_file, tensorboard, wandb=wandb,
            flops_per_token=args.flops_per_token, devices=dist.get_world_size(),
        )  # fmt: skip


def _is_validated(args: argparse.Namespace, step: int) -> bool:
    """An early stop is no reason: it must save at once, and log what a whole run would."""
    intervals = [args.eval_interval, args.keep_checkpoints and args.save_interval]
    return step == args.train_iters or any(every and step % every == 0 for every in intervals)


def _take_steps(run: Run, log: StepLog) -> None:
    args, is_rank_0 = run.args, dist.get_rank() == 0
    last = min(args.train_iters, args.stop_after or args.train_iters)
    if run.step == 0 and args.eval_interval and (validated := run.validate()) and is_rank_0:
        log.write_start(validated)
        print(f"step 0/{args.train_iters} | valid_loss {validated['valid_loss']:.4f}", flush=True)
    while run.step < last:
        log.begin_step()
        record = run.train_step()
        if stop_requested(args.stop_file):
            last = run.step
        progress = f"step {run.step}/{args.train_iters} | loss {record['loss']:.4f}"
        progress += run.describe_exchange()
        if run.held_out and _is_validated(args, run.step):
            with log.paused():
                record |= run.validate()
            progress += f" | valid_loss {record['valid_loss']:.4f}"
        if is_rank_0:
            print(progress, "|", describe_speed(log.write(record)), flush=True)
        due = run.step == last or run.step % args.save_interval == 0
        if due and args.save and not args.gradients_dir:
            run.save(record.get("valid_loss"))


def _train(args: argparse.Namespace) -> None:
    run = Run(args)
    with _step_log(args) as log:
        _take_steps(run, log)
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
