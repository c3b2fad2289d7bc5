"""What fairseq's distributed tests run on every rank."""

import contextlib
import errno
import io
import json
import os
import shlex
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from fairseq.trainer import Trainer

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


def train(data, flags, out, overflow_at=None, late_rank=None, env=None, dumps=True):
    """`fairseq-train`'s main, on one process or on each rank. Returns what this rank saw.

    `dumps` asks for the metrics and the gradients, by flags that only our architectures have.
    """
    from fairseq import checkpoint_utils, metrics
    from fairseq_cli import train as train_cli

    os.environ.update(env or {})
    out = Path(out)
    flags += f" --save-dir {out}"
    if dumps:
        flags += f" --moe-metrics-file {out}/metrics.jsonl --moe-gradients-dir {out}/gradients"
    seen, clip, validate = {"norms": [], "valid": []}, MoETrainer.clip_grad_norm, train_cli.validate

    def clipping(trainer, limit):
        seen["model"], seen["attempts"] = trainer.get_model(), seen.get("attempts", 0) + 1
        seen["logged"] = metrics.get_smoothed_values("train")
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
    lines = (out / "metrics.jsonl").read_text().splitlines() if dumps else []
    return seen | {"metrics": [*map(json.loads, lines)]}


def refusal(data, flags, out, **options):
    try:
        train(data, flags, out, **options)
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def bases_of_own_trainer(data, flags):
    class OwnTrainer(Trainer):
        pass

    model, criterion, _ = fairseq_runs.build(data, flags)
    trainer = OwnTrainer(_configure(data, flags), None, model, criterion)
    return [kind.__name__ for kind in type(trainer).__mro__]


def save_slowly(data, flags, out, timeout):
    """Rank 0's write outlasts the `timeout` of the groups that a training step uses."""
    plain_save, plain_write = fairseq_runs.train_cli.validate_and_save, torch.save

    def write(*arguments):
        time.sleep(timeout + 1)
        plain_write(*arguments)

    def save(cfg, trainer, *arguments):
        groups = [trainer.groups.world, trainer.groups.data, trainer.groups.expert]
        dist.barrier()
        for group in groups:
            group.set_timeout(timedelta(seconds=timeout))
        try:
            with mock.patch.object(torch, "save", write):
                result = plain_save(cfg, trainer, *arguments)
            dist.all_reduce(torch.zeros(1))  # as the next step would
        finally:
            for group in groups:
                group.set_timeout(timedelta(seconds=120))
        return result

    with mock.patch.object(fairseq_runs.train_cli, "validate_and_save", save):
        train(data, flags, out)


class _FillingFile(io.FileIO):
    def write(self, data):
        if self.tell() > 2000:
            _no_space()
        return super().write(data)


def _no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def full_disk(moment):
    """A context in which the system call of one stage of a save finds no space."""

    def opening(path, mode="r", *arguments, plain=Path.open, **options):
        if path.name.endswith(".pt.unfinished") and mode == "wb":
            return _FillingFile(path, mode)
        return plain(path, mode, *arguments, **options)

    return {
        "gather": mock.patch.object(os, "posix_fallocate", _no_space),
        "write": mock.patch.object(Path, "open", opening),
        "copy": mock.patch.object(os, "sendfile", _no_space),
    }[moment]


def fill_the_disk(data, flags, out, moment):
    try:
        with full_disk(moment):
            train(data, flags, out)
    except (OSError, ValueError) as error:
        return str(error)
    return "it was saved"


def run_printed(command):
    """Run a command that `--dry-run` printed. Returns the targets of this rank's microbatches."""
    data, *words = shlex.split(command.partition("fairseq-train ")[2])
    words += ["--distributed-rank", str(dist.get_rank())] if dist.is_initialized() else []
    targets, plain = [], MoETrainer.train_step

    def step(trainer, samples, **options):
        targets.extend(one["target"] for one in samples if one)
        return plain(trainer, samples, **options)

    vars(fairseq_runs.checkpoint_utils.save_checkpoint).pop("best", None)
    with mock.patch.object(MoETrainer, "train_step", step):
        fairseq_runs.train_cli.main(fairseq_runs.configure(data, words))
    return targets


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
