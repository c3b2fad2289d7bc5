"""From one rank's command to a job on one node or several."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from moe_layers.options import ConfigError
from moe_recipes.hosts import words
from moe_recipes.recipe.schema import Recipe

_PORT = 29500
_WAIT_SECONDS = 24 * 3600  # the first node prepares the data before it joins


class Node(NamedTuple):
    """This machine's place in the job."""

    rank: int = 0
    master: str = "127.0.0.1"
    port: int = _PORT


def find_node(recipe: Recipe, rank: int | None, master: str | None, strict: bool = True) -> Node:
    """Return this machine's place in the job.

    Args:
        recipe: gives the number of nodes.
        rank: `--node-rank`. By default, Slurm's number of this node.
        master: `--master`, as HOST[:PORT].
        strict: False for a dry run, which may lack both.
    """
    nodes = recipe.parallel.nodes
    if nodes == 1:
        if rank or master:
            raise ConfigError("--node-rank and --master need several nodes: set parallel.nodes")
        return Node()
    if rank is None and os.environ.get("SLURM_NODEID", "").isdecimal():
        rank = int(os.environ["SLURM_NODEID"])
    if strict and (rank is None or master is None):
        raise ConfigError(
            f"parallel.nodes={nodes} needs --node-rank and --master on each node. "
            "Or use --slurm; or --shrink, to try a small copy here"
        )
    if not 0 <= (rank or 0) < nodes:
        raise ConfigError(f"--node-rank {rank} is not allowed: use 0 to {nodes - 1}")
    address = re.fullmatch(r"(\w[\w.-]*)(?::(\d{1,5}))?", master or "FIRST-NODE")
    if not address or int(address[2] or 0) > 65535:
        raise ConfigError(f"--master {master} is not allowed: use the first node's HOST[:PORT]")
    return Node(rank or 0, address[1], int(address[2] or _PORT))


def on_every_rank(command: list[str], recipe: Recipe, node: Node) -> list[str]:
    """Return the command that starts this node's ranks: `command` itself, or torchrun with it."""
    parallel = recipe.parallel
    if parallel.ranks == 1:
        return command
    alone = {"--standalone": True, "--local-addr": "127.0.0.1"}
    together = {
        "--nnodes": parallel.nodes,
        "--node-rank": node.rank,
        "--master-addr": node.master,
        "--master-port": node.port,
        "--rdzv-conf": f"timeout={_WAIT_SECONDS}",
    }
    settings = {
        **(alone if parallel.nodes == 1 else together),
        "--nproc-per-node": parallel.ranks // parallel.nodes,
        "--tee": 3,  # marks each line with its rank
        "--log-dir": recipe.folder / "ranks",
        "--no-python": True,
    }
    return ["torchrun", *words(settings), *command]


def sbatch_script(recipe: Recipe, arguments: Sequence[str]) -> str:
    """Return a Slurm script that runs `moe-layers train` with `arguments` on each node.

    `#SBATCH` lines cannot quote, so they hold no text of the user's unfiltered.
    """
    parallel = recipe.parallel
    name = re.sub(r"[^\w.-]", "_", recipe.folder.name, flags=re.ASCII)[:60] or "moe-layers"
    gpus = [f"#SBATCH --gpus-per-node={parallel.ranks // parallel.nodes}"]
    command = shlex.join([sys.executable, "-m", "moe_recipes", "train", *arguments])
    if parallel.nodes > 1:
        first = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
        command += f' --master "{first}:${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}"'
    lines = [
        "#!/bin/bash",
        f"#SBATCH --job-name={name}",
        f"#SBATCH --nodes={parallel.nodes}",
        "#SBATCH --ntasks-per-node=1",
        "#SBATCH --exclusive",
        "#SBATCH --mem=0",  # all of the node's: --exclusive alone gives the default share
        *(gpus if recipe.train.device != "cpu" else ()),
        f"#SBATCH --signal=B:TERM@{recipe.train.grace_seconds}",
        "",
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        "# At the signal before the time limit, the run saves and stops. Submit again to resume.",
        f"stop() {{ touch -- {shlex.quote(str(recipe.stop_file))}; }}",
        "trap stop TERM",
        # A node's one task starts all its ranks, which must not share that task's cores.
        f"srun --kill-on-bad-exit --cpu-bind=none {command} &",
        "job=$!",
        'while kill -0 "$job" 2>/dev/null; do wait "$job"; done  # a signal ends a wait early',
        'wait "$job"',
    ]
    return "\n".join(lines) + "\n"
