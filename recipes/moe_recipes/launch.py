"""Run a host's command: its output goes to a log, and its metrics drive a progress bar."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from moe_layers.options import ConfigError
from moe_recipes.failures import culprit
from moe_recipes.hosts import words
from moe_recipes.metrics import read_lines, read_metrics
from moe_recipes.schema import Recipe

_ERROR_LINES = 30


def choose_device(recipe: Recipe) -> str:
    import torch

    wanted, gpus, ranks = recipe.train.device, torch.cuda.device_count(), recipe.parallel.ranks
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return "cpu"
    if gpus < ranks:
        raise ConfigError(
            f"train.device={wanted} needs a GPU for each of {ranks} ranks, and torch finds {gpus}: "
            "use fewer ranks, or train.device=cpu"
        )
    return "cuda"


def _on_every_rank(command: list[str], recipe: Recipe) -> list[str]:
    if recipe.parallel.ranks == 1:
        return command
    settings = {
        "--standalone": True,
        "--local-addr": "127.0.0.1",
        "--nproc-per-node": recipe.parallel.ranks,
        "--tee": 3,  # marks each line with its rank
        "--log-dir": recipe.folder / "ranks",
        "--no-python": True,
    }
    return ["torchrun", *words(settings), *command]


def _environment(recipe: Recipe) -> dict[str, str]:
    # The host's executables are found even when this environment was never activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if recipe.train.device == "cpu" else {}
    # All ranks are on this machine, whose own name may not even resolve.
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return {**loopback, **os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **hidden}


@contextlib.contextmanager
def _running(command: list[str], recipe: Recipe, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The host never outlives us."""

    def interrupt(*_: Any) -> None:
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, env=_environment(recipe), stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        signal.signal(signal.SIGTERM, before)


def run_with_progress(command: list[str], recipe: Recipe, done: int) -> int:
    """`command` is that of one rank. Returns the exit status."""
    command = _on_every_rank(command, recipe)
    print(shlex.join(command), flush=True)
    log = recipe.folder / "host.log"
    log.touch()
    log_start = log_read = log.stat().st_size
    metrics_read = recipe.metrics.stat().st_size
    bar = tqdm(
        total=recipe.train.last_step, initial=done, unit="step", desc=recipe.host,
        mininterval=0.1 if sys.stderr.isatty() else 5,
    )  # fmt: skip
    with bar, _running(command, recipe, log) as process:
        status, shown = None, set()
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.2)
            lines, log_read = read_lines(log, log_read)
            for line in lines:
                # Our own notices, such as a fallback to a slower back end, must not hide in a log.
                notice = line[line.index("moe-layers: ") :] if "moe-layers: " in line else None
                if notice and notice not in shown and "warnings.warn" not in line:
                    shown.add(notice)
                    bar.write(notice, file=sys.stderr)
            records, metrics_read = read_metrics(recipe.metrics, metrics_read)
            if records:
                bar.set_postfix_str(f"loss {records[-1]['loss']:.3f}", refresh=False)
                bar.update(records[-1]["step"] - bar.n)
    if status:
        who, lines = culprit(read_lines(log, log_start)[0])
        print(f"error: {who or recipe.host} failed. From {log}:", file=sys.stderr)
        print("\n".join(lines[-_ERROR_LINES:]), file=sys.stderr)
    return 1 if status else 0
