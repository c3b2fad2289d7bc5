"""Usage: killed_saves.py KIND FOLDER. Prints what became of saves that were killed, as JSON.

Each trial is a job of two ranks that resumes, takes one step and saves. They are forked, so that
the imports and the kernels' self-checks are paid for once.
"""

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch._dynamo
import torch.distributed as dist

from moe_layers import MoE, MoEConfig, inspect_checkpoint, save_checkpoint
from moe_layers.convert import finding

KIND, FOLDER, KILLS = sys.argv[1], Path(sys.argv[2]), 20
FILE_CALLS = {"write", "write_record", "sendfile", "fsync", "mkdir", "rename", "replace"}


def saved_step(root):
    return inspect_checkpoint(root).step if finding.latest_in(root) else 0


if KIND == "pytorch":
    from support.checkpoint_cases import resumable_run

    def train(root, stop, around):
        return resumable_run(root, stop, (2, 1), 0.1, save=around(save_checkpoint))

    resumable_run(FOLDER / "warm-up", 1, dropout=0.1)

elif KIND == "fairseq":
    from support import fairseq_cases, fairseq_runs

    fairseq_runs.write_data(FOLDER)
    FLAGS = (
        f"{fairseq_runs.LM} --moe-expert-parallel-size 2 --ddp-backend legacy_ddp --dropout 0.1 "
        "--save-interval-updates 1 --keep-interval-updates 2 --disable-validation"
    )
    fairseq_cases.train(
        FOLDER, f"{FLAGS} --moe-expert-parallel-size 1 --max-update 1", FOLDER / "warm-up"
    )

    def train(root, stop, around):
        saving = fairseq_runs.checkpoint_utils
        with mock.patch.object(saving, "save_checkpoint", around(saving.save_checkpoint)):
            seen = fairseq_cases.train(FOLDER, f"{FLAGS} --max-update {stop}", root)
        return {line["step"]: line["loss"] for line in seen["metrics"]}

else:
    from support import megatron_cases
    from support.megatron_flags import SPEC, tiny_flags

    FLAGS = f"{tiny_flags(FOLDER)} {SPEC} --expert-model-parallel-size 2 --hidden-dropout 0.1"

    def train(root, stop, around):
        run = megatron_cases.start(f"{FLAGS} --global-batch-size 4 --save {root}")
        records = [run.train_step() for _ in range(run.step, stop)]
        around(run.save)()
        return {record["step"]: record["loss"] for record in records}


@contextlib.contextmanager
def dying_at(moment, calls, in_helpers=False):
    """Rank 0, or a writer that it forks, kills the whole job before or after a call that writes."""
    rank_0 = os.getpid()

    def count(frame, event, function):
        if (
            event in ("c_call", "c_return")
            and function.__name__ in FILE_CALLS
            and not isinstance(function.__self__, str)
        ):
            calls.append(function.__name__)
            if len(calls) == moment and (in_helpers or os.getpid() == rank_0):
                os.killpg(0, signal.SIGKILL)

    sys.setprofile(count if dist.get_rank() == 0 else None)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def full_disk(*_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def be_rank(rank, store, root, stop, mishap):
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    calls = []

    def around(save):
        return functools.wraps(save)(lambda *a, **k: mishap(calls)(save)(*a, **k))

    losses = train(root, stop, around)
    if rank == 0:
        (FOLDER / "result.json").write_text(json.dumps({"losses": losses, "calls": len(calls)}))


def trial(root, stop, mishap):
    """What rank 0 reported; None if it did not get that far."""
    for name in ("store", "result.json"):
        (FOLDER / name).unlink(missing_ok=True)
    if not (leader := os.fork()):
        os.setsid()
        signal.alarm(60)
        other = os.fork()
        try:
            be_rank(0 if other else 1, FOLDER / "store", root, stop, mishap)
        except BaseException:
            traceback.print_exc()
            os.killpg(0, signal.SIGKILL)
        if other:
            os.waitpid(other, 0)
        os._exit(0)
    os.waitpid(leader, 0)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)  # helpers that a writer started
    result = FOLDER / "result.json"
    return json.loads(result.read_text()) if result.exists() else None


def undisturbed(calls):
    return dying_at(None, calls)


MoE(MoEConfig(4, 4, 4, activation="gelu"))(torch.zeros(1, 4))  # builds the kernels once
root = FOLDER / "killed"
for stop in (1, 2, 3):  # until older checkpoints are being deleted too
    calls = trial(root, stop, undisturbed)["calls"]
moments = sorted({*range(1, calls, max(calls // 12, 1)), *range(calls, 0, -1)[:KILLS]})
moments = sorted({*moments[:10], *moments[10 - KILLS :]})
steps, finished = [saved_step(root)], []
kills = [functools.partial(dying_at, at, in_helpers=at in moments[:10]) for at in moments]
for mishap in [*kills, full_disk]:
    finished.append(trial(root, steps[-1] + 1, mishap) is not None)
    steps.append(saved_step(root))
last = steps[-1] + 1
found, whole = (trial(one, last, undisturbed)["losses"] for one in (root, FOLDER / "whole"))
losses = [found[str(last)], whole[str(last)]]
print(json.dumps({"moments": moments, "steps": steps, "finished": finished, "losses": losses}))
