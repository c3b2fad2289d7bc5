"""Run a host's command: its output goes to a log, and its metrics drive a progress bar."""

import contextlib
import ctypes
import functools
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_layers.monitoring.metrics import read_lines, read_metrics
from moe_layers.options import ConfigError
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run.cluster import Node, on_every_rank
from moe_recipes.run.failures import report
from moe_recipes.run.progress import progress_bar

_SET_PARENT_DEATH_SIGNAL = 1
# The setting survives the exec. A rank whose parent is 1 has lost torchrun already.
_TIE_TO_PARENT = (
    "import ctypes, os, sys; "
    f"ctypes.CDLL(None).prctl({_SET_PARENT_DEATH_SIGNAL}, {int(signal.SIGKILL)}); "
    "os.getppid() == 1 or os.execvp(sys.argv[1], sys.argv[1:])"
)
_STOPPING = "moe-layers: saving after this step. A second signal stops without saving"


def count_gpus() -> int:
    """Return the number of GPUs that torch sees. This imports torch."""
    import torch

    return torch.cuda.device_count()


def choose_device(recipe: Recipe, must_fit: bool = True) -> str:
    """Return "cpu" or "cuda" for `train.device`. With `must_fit`, too few GPUs are refused."""
    wanted, ranks = recipe.train.device, recipe.parallel.ranks // recipe.parallel.nodes
    if wanted == "cpu" or (wanted == "auto" and not count_gpus()):
        return "cpu"
    if must_fit and (gpus := count_gpus()) < ranks:
        raise ConfigError(
            f"train.device={wanted} needs a GPU for each of {ranks} ranks, and torch finds {gpus}: "
            "use fewer ranks, more parallel.nodes, or train.device=cpu"
        )
    return "cuda"


def environment(alone: bool = True, on_cpu: bool = False) -> dict[str, str]:
    """Return the environment variables for a host's process.

    Args:
        alone: whether the job has one node, whose ranks then meet over loopback.
        on_cpu: whether to hide the GPUs.
    """
    # The host's executables are found even when this environment was never activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    # This machine's own name may not even resolve.
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} if alone else {}
    return {**loopback, **os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **hidden}


def _end_with_parent() -> Callable[[], Any] | None:
    """Even if we are killed outright, the host must not go on writing to an `out` left unlocked."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


def _ending_with_torchrun(command: list[str], recipe: Recipe) -> list[str]:
    """torchrun gives each rank a session of its own, in which it would outlive a SIGKILL."""
    if sys.platform != "linux" or recipe.parallel.ranks == 1:
        return command
    return [sys.executable, "-I", "-S", "-c", _TIE_TO_PARENT, *command]


@contextlib.contextmanager
def _running(
    command: list[str], recipe: Recipe, log: Path, signals: list[int]
) -> Iterator[subprocess.Popen[bytes]]:
    """The host has a session of its own, so that signals reach us alone. They go in `signals`."""

    def ask_to_stop(number: int, _: Any) -> None:
        # `timeout` and some shells send one signal twice: to us, and to our group.
        if signals and time.monotonic() > asked_at[0] + 1:
            raise KeyboardInterrupt
        recipe.stop_file.touch()
        signals.append(number)
        asked_at.append(time.monotonic())

    asked_at: list[float] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        with log.open("ab") as file:
            process = subprocess.Popen(
                command, env=environment(recipe.parallel.nodes == 1, recipe.train.device == "cpu"),
                stdin=subprocess.DEVNULL, stdout=file, stderr=file,
                start_new_session=True, preexec_fn=_end_with_parent(),
            )  # fmt: skip
        stack.callback(process.wait)
        stack.callback(process.terminate)
        yield process


def describe_losses(by_corpus: dict[str, float]) -> str:
    """Return a record's `valid_losses` as text."""
    return ", ".join(f"{name} {loss:.4f}" for name, loss in by_corpus.items())


def run_with_progress(
    command: list[str], recipe: Recipe, done: int, node: Node, if_out_of_memory: str = ""
) -> int:
    """Run this node's ranks to their end. A signal makes them save and stop.

    Args:
        command: one rank's command.
        recipe: gives the ranks and the run's folder.
        done: the steps that are saved already.
        node: this machine's place in the job.
        if_out_of_memory: what to say in place of an allocator's traceback.

    Returns:
        0, or 1 if the host failed, or 128 plus the number of the signal that stopped it.
    """
    print(shlex.join(on_every_rank(command, recipe, node)), flush=True)
    command = on_every_rank(_ending_with_torchrun(command, recipe), recipe, node)
    recipe.folder.mkdir(parents=True, exist_ok=True)
    log = recipe.folder / (f"host.node{node.rank}.log" if node.rank else "host.log")
    log.touch()
    log_start = log_read = log.stat().st_size
    metrics_read = 0 if node.rank else recipe.metrics.stat().st_size
    signals: list[int] = []
    bar = progress_bar(
        recipe.host, recipe.train.last_step, initial=done, unit="step", disable=node.rank > 0
    )
    with bar, _running(command, recipe, log, signals) as process:
        status, shown = None, set()
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.2)
            lines, log_read = read_lines(log, log_read)
            for line in [*lines, *([_STOPPING] if signals else ())]:
                # Our own notices, such as a fallback to a slower back end, must not hide in a log.
                notice = line[line.index("moe-layers: ") :] if "moe-layers: " in line else None
                if notice and notice not in shown and "warnings.warn" not in line:
                    shown.add(notice)
                    bar.write(notice, file=sys.stderr)
            if node.rank:
                continue
            records, metrics_read = read_metrics(recipe.metrics, metrics_read)
            for record in (record for record in records if "valid_loss" in record):
                said = f"step {record['step']}: held-out loss {record['valid_loss']:.4f}"
                if by_corpus := record.get("valid_losses"):
                    said += f" ({describe_losses(by_corpus)})"
                bar.write(said, file=sys.stderr)
            if records and records[-1]["step"]:
                bar.set_postfix_str(f"loss {records[-1]['loss']:.3f}", refresh=False)
                bar.update(records[-1]["step"] - bar.n)
    if status:
        print(
            report(read_lines(log, log_start)[0], status, recipe, log, if_out_of_memory),
            file=sys.stderr,
        )
        return 1
    if recipe.stop_file.exists() and not node.rank and bar.n < recipe.train.last_step:
        print(f"saved and stopped at step {bar.n}: the same command resumes", file=sys.stderr)
    if signals and bar.n < recipe.train.last_step:
        return 128 + signals[0]
    return 0
