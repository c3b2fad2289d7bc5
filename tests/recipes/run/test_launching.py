"""Printed commands, several nodes, Slurm, and signals."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from moe_layers.monitoring.metrics import read_metrics
from support.commands import SMALL, command, refusal
from support.processes import run

HOSTILE = 'it\'s $(touch x) `touch y`; "a" *\n#SBATCH é'
MEGATRON = pytest.param("megatron_gpt_tiny", signal.SIGTERM, marks=pytest.mark.megatron)
# One machine plays both nodes.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
trap '' TERM
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


def steps_of(out):
    return [record["step"] for record in read_metrics(out / "metrics.jsonl")[0]]


def stopped_by(number, words, out, kill=os.killpg, **options):
    """The job's status and output, when it gets the signal after its second step."""
    with subprocess.Popen(
        words, start_new_session=True, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options,
    ) as job:  # fmt: skip
        try:
            deadline = time.monotonic() + 150
            while len(steps_of(out)) < 2 and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            kill(job.pid, number)
            said = job.communicate(timeout=100)[0]
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, said


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def saved_step(out):
    return int(re.search(r"step:? +(\d+)", command("inspect", out))[1])


@pytest.mark.parametrize("recipe", ["fairseq_lm_tiny", "megatron_gpt_tiny"])
def test_a_printed_command_keeps_users_text_as_text(tmp_path, capsys, recipe):
    flag = "--log-file" if recipe.startswith("fairseq") else "--tensorboard-dir"
    out, words = tmp_path / HOSTILE, f"host_args={flag} {shlex.quote(HOSTILE)}"
    printed = command("train", recipe, f"out={out}", words, "--dry-run")
    read_by_bash = run("bash", "-c", f"printf '%s\\0' {printed}", cwd=tmp_path).stdout.split("\0")
    assert {HOSTILE, str(out / "checkpoints")} <= {*read_by_bash}
    assert "moe-layers prepare" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_cluster_recipe_is_printed_on_a_laptop():
    words = command("train", "megatron_mixtral_8x7b", "--dry-run", "--node-rank=3", "--master=a:7")
    assert words.startswith("torchrun --nnodes 4 --node-rank 3 --master-addr a --master-port 7 ")
    assert "--nproc-per-node 8 " in words
    assert "needs --node-rank and --master" in refusal("train", "megatron_mixtral_8x7b")
    assert "set parallel.nodes" in refusal("train", "megatron_gpt_tiny", "--master=a")


@pytest.mark.parametrize(("recipe", "number"), [("fairseq_lm_tiny", signal.SIGINT), MEGATRON])
@pytest.mark.slow
def test_a_signal_to_the_whole_group_saves_and_stops(tmp_path, recipe, number):
    words = ["train", recipe, *SMALL, "train.steps=9999", f"out={tmp_path}"]
    status, said = stopped_by(number, [sys.executable, "-m", "moe_recipes", *words], tmp_path)
    last = steps_of(tmp_path)[-1]
    assert (status, f"saved and stopped at step {last}:" in said) == (128 + number, True), said
    assert saved_step(tmp_path) == last
    assert not (tmp_path / "stop").exists()


@pytest.mark.slow
def test_the_sbatch_script_trains_on_two_nodes_and_saves_before_the_time_limit(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name, script in (("srun", SRUN), ("scontrol", "#!/bin/sh\necho 127.0.0.1; echo other")):
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    out = tmp_path / HOSTILE
    layout = ["parallel.expert=2", "parallel.nodes=2", "train.device=cpu", "train.steps=9999"]
    layout.append("train.grace_seconds=1800")
    command("train", "fairseq_lm_tiny", *SMALL, *layout, "--slurm", f"out={HOSTILE}")
    script = (out / "train.sbatch").read_text()
    options = script.partition("\n\n")[0].split()
    assert {"--nodes=2", "--mem=0", "--signal=B:TERM@1800"} <= {*options}
    assert re.search("^srun .*--cpu-bind=none ", script, re.M)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "MASTER_PORT": str(port)}
    env = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job = ["bash", out / "train.sbatch"]
    status, said = stopped_by(signal.SIGTERM, job, out, os.kill, env=env, cwd=tmp_path / "bin")
    assert status == 0, said
    assert saved_step(out) == steps_of(out)[-1] < 9999
    assert (out / "host.node1.log").exists()
    assert {file.name for file in tmp_path.iterdir()} == {"bin", HOSTILE}


@pytest.mark.parametrize("victim", ["torchrun", "moe-layers"])
def test_no_rank_outlives_a_sigkill(tmp_path, victim):
    """The ranks ignore SIGTERM, as one does that is stuck in a collective."""
    rank = "import os, signal, time; signal.signal(15, signal.SIG_IGN); "
    rank += "open(f'pid{os.getpid()}', 'w'); time.sleep(300)"
    code = f"""
import sys
from moe_recipes.recipe.loading import load
from moe_recipes.run.cluster import Node
from moe_recipes.run.launch import run_with_progress
recipe = load("fairseq_lm_tiny", ["parallel.expert=2", "out=."])
recipe.metrics.touch()
sys.exit(run_with_progress([sys.executable, "-c", {rank!r}], recipe, 0, Node()))
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE
    ) as job:
        started = []
        try:
            deadline = time.monotonic() + 100
            while len([*tmp_path.glob("pid*")]) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            started = [psutil.Process(int(file.name[3:])) for file in tmp_path.glob("pid*")]
            assert len(started) == 2
            started.append(torchrun := started[0].parent())
            (torchrun if victim == "torchrun" else job).kill()
            deadline = time.monotonic() + 5
            while any(map(is_alive, started)) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert not any(map(is_alive, started))
            said = job.communicate(timeout=30)[1].decode()
        finally:
            for process in (*filter(is_alive, started), job):
                process.kill()
    if victim == "torchrun":
        assert (job.returncode, said.splitlines()[-1]) == (1, "torchrun was killed by signal 9")


def test_an_sbatch_script_replaces_no_other_file(tmp_path):
    (mine := tmp_path / "job.sh").write_text("mine")
    assert "would replace" in refusal("train", "fairseq_lm_tiny", "--slurm", mine)
    assert mine.read_text() == "mine"


@pytest.mark.megatron
def test_a_dry_run_refuses_what_megatron_would():
    for flags, message in (("--nope", "--nope"), ("--moe-router-topk 99", "top_k=99")):
        said = refusal("train", "megatron_gpt_tiny", f"host_args={flags}", "--dry-run")
        assert "megatron would refuse this run" in said and message in said
