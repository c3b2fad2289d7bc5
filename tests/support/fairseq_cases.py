"""What fairseq's distributed tests run on every rank."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from moe_fairseq.model.architectures import moe_layers_of
from moe_fairseq.training.trainer import MoETrainer
from support import fairseq_runs, measuring


def _configure(data, flags):
    """Once for all ranks, as fairseq's launcher does: it takes longer than these runs."""
    if not dist.is_initialized():
        return fairseq_runs.configure(data, flags)
    flags += f" --distributed-world-size {dist.get_world_size()}"
    shared = [None if dist.get_rank() else fairseq_runs.configure(data, flags)]
    dist.broadcast_object_list(shared)
    shared[0].distributed_training.distributed_rank = dist.get_rank()
    return shared[0]


def train(data, flags, out, overflow_at=None, late_rank=None, env=None):
    """`fairseq-train`'s main, on one process or on each rank. Returns what this rank saw."""
    from fairseq import checkpoint_utils
    from fairseq_cli import train as train_cli

    os.environ.update(env or {})
    out = Path(out)
    flags += (
        f" --save-dir {out} --moe-metrics-file {out}/metrics.jsonl "
        f"--moe-gradients-dir {out}/gradients"
    )
    seen, clip, validate = {"norms": [], "valid": []}, MoETrainer.clip_grad_norm, train_cli.validate

    def clipping(trainer, limit):
        seen["model"], seen["attempts"] = trainer.get_model(), seen.get("attempts", 0) + 1
        if late_rank is not None and dist.get_rank() == late_rank:
            trainer._start_time -= 3600
        if seen["attempts"] == overflow_at and dist.get_rank() == 1:
            moe_layers_of(seen["model"])[0].experts.w_out.grad[0, 0, 0] = torch.inf
        seen["norms"].append(float(norm := clip(trainer, limit)))
        return norm

    def validating(*arguments):
        seen["valid"] += (losses := validate(*arguments))
        return losses

    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    with (
        mock.patch.object(MoETrainer, "clip_grad_norm", clipping),
        mock.patch.object(train_cli, "validate", validating),
    ):
        train_cli.main(_configure(data, flags))
    with contextlib.suppress(ValueError):
        dist.barrier()
    seen["weights"] = {
        name: p.detach() for name, p in seen.pop("model").named_parameters() if p.requires_grad
    }
    return seen | {"metrics": [*map(json.loads, (out / "metrics.jsonl").read_text().splitlines())]}


def refusal(data, flags, out):
    try:
        train(data, flags, out)
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def measure(command):
    """Of a step of a command that `--dry-run` printed, in bytes. See `support.measuring`."""
    found, plain = {}, MoETrainer.train_step

    def step(trainer, samples, **options):
        model, logged = trainer.get_model(), []

        def run():
            logged.append(plain(trainer, samples, **options))

        found.update(measuring.step(model, run, moe_layers_of(model)))
        tensors = [one for weight in model.parameters() for one in (weight, weight.grad)]
        for weight, kept in trainer.optimizer.optimizer.state.items():
            tensors += [weight, weight.grad, *kept.values()]
        found["state"] = measuring.bytes_of(tensors)
        return logged[0]

    data, flags = command.partition("fairseq-train ")[2].split(" ", 1)
    flags = flags.replace("'", "") + " --no-save --disable-validation"
    if dist.is_initialized():
        flags += f" --distributed-rank {dist.get_rank()}"
    with mock.patch.object(MoETrainer, "train_step", step):
        fairseq_runs.train_cli.main(fairseq_runs.configure(data, flags))
    return found
