"""Dense against MoE at equal work per token, and three ways to balance. See docs/routing.md.

The corpus is the top-level modules of Python's standard library, which every machine has.
"""

import argparse
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.hosts import find_host
from moe_recipes.infer.checkpoints import locate
from moe_recipes.recipe.loading import load

RECIPE = "fairseq_lm_tiny"
# Each token passes 256 GELU units in every layer.
COARSE = "moe.activation=gelu moe.num_experts=16 moe.top_k=2 moe.hidden_dim=128"
FINE = "moe.activation=gelu moe.num_experts=32 moe.top_k=4 moe.hidden_dim=64"
MODELS = {
    "dense": "moe=null",
    "2 of 16, no balancing": f"{COARSE} moe.losses.balance=0",
    "2 of 16, loss": COARSE,
    "2 of 16, bias": f"{COARSE} moe.losses.balance=0 moe.routing.balancing_bias=true",
    "4 of 32, loss": FINE,
}
LAST_STEPS = 100  # over which loads are added up


def write_corpus(path):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    path.write_text("".join(module.read_text(errors="replace") for module in modules))


@torch.no_grad()
def held_out_loss(recipe):
    saved = locate(recipe.out)
    host = find_host(saved.host)
    model = host.open_model(saved.checkpoint, saved.data).module
    tokens = torch.cat([torch.from_numpy(run) for run in host.held_out(saved.data)])[1:]
    length = recipe.data.sequence_length
    windows = tokens.unfold(0, length + 1, length)
    total = sum(
        F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], reduction="sum")
        for batch in windows.split(64)
    )
    return float(total) / windows[:, 1:].numel()


def loads(recipe):
    """[layers, experts], as multiples of an even load, busiest first."""
    records = read_metrics(recipe.metrics)[0][-LAST_STEPS:]
    counts = torch.tensor([record["tokens_per_expert"] for record in records]).sum(0).float()
    return (counts / counts.mean(1, keepdim=True)).sort(descending=True).values


def plot(losses, shares, path):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for number, (name, values) in enumerate(losses.items()):
        left.plot(values, [name] * len(values), "o", color=f"C{number}")
        if "of 16" in name:
            mean = torch.cat(shares[name]).mean(0)
            right.plot(range(1, 17), mean, ".-", color=f"C{number}", label=name)
    left.invert_yaxis()
    left.set(xlabel="held-out loss, nats per byte (a dot per seed)")
    right.set(xlabel="experts, busiest first", ylabel="load / even load", ylim=0)
    right.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/routing-experiment"))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_corpus(corpus := args.out / "corpus.txt")
    losses, shares = {name: [] for name in MODELS}, {name: [] for name in MODELS}
    for seed in range(1, args.seeds + 1):
        for number, (name, keys) in enumerate(MODELS.items()):
            overrides = [
                *keys.split(), f"out={args.out}/model{number}-seed{seed}", f"data.text={corpus}",
                f"train.steps={args.steps}", f"train.seed={seed}", "train.warmup_steps=50",
                "train.micro_batch=16", "train.micro_batches=1",
            ]  # fmt: skip
            command = [sys.executable, "-m", "moe_recipes", "train", RECIPE, *overrides]
            subprocess.run(command, check=True)
            recipe = load(RECIPE, overrides)
            losses[name].append(held_out_loss(recipe))
            shares[name] += [loads(recipe)] if recipe.moe else []
    print("| model | held-out loss, by seed | busiest expert | idlest expert |\n|---|---|---|---|")
    for name, values in losses.items():
        load_of = torch.cat(shares[name]) if shares[name] else None
        extremes = " | " if load_of is None else f"{load_of.max():.2f} | {load_of.min():.2f}"
        print(f"| {name} | {', '.join(f'{value:.3f}' for value in values)} | {extremes} |")
    plot(losses, shares, args.out / "routing.png")


if __name__ == "__main__":
    main()
