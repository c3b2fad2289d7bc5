"""The fine shape with split experts, beside Megatron's layer with its `alltoall` dispatcher.

    python benchmarks/exchange.py                                      # two ranks, on loopback
    torchrun --standalone --nproc-per-node 8 benchmarks/exchange.py    # or any other number

A step is forward and backward in fp32, on 2048 tokens a rank, and lasts until all ranks are done.
The contenders take turns. The one without an all-to-all holds all experts on each rank, so the
difference from it is what the exchange costs.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed as dist

from moe_layers import Exchange, Groups, MoE, MoEConfig
from moe_recipes.bench import race, timing
from moe_recipes.hosts import find_host

TOKENS, SIZES = 2048, (512, 128, 64, 8)
MEGATRON = "Megatron, alltoall"


def contenders(device):
    """By name, a step that returns the output and the gradients. All have the same weights."""

    def layer_of(groups, chunks=1):
        torch.manual_seed(0)
        return MoE(MoEConfig(*SIZES, exchange=Exchange(chunks=chunks)), groups, device=device)

    groups = Groups.create(expert=dist.get_world_size())
    ours = {
        race.OURS: layer_of(groups),
        "ours, 2 chunks": layer_of(groups, 2),
        "ours, no all-to-all": layer_of(None),
    }
    layers = {name: (one, lambda x, one=one: one(x).hidden) for name, one in ours.items()}
    layers[MEGATRON] = find_host("megatron").own_layer(ours[race.OURS])
    torch.manual_seed(1 + dist.get_rank())
    x, grad = torch.randn(2, TOKENS, 1, SIZES[0], device=device)
    x.requires_grad_()
    return {
        name: race.differentiating(lambda run=run: run(x), [x, *module.parameters()], grad)
        for name, (module, run) in layers.items()
    }


def measure(rounds, **rendezvous):
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "(?!moe-layers)")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **rendezvous)
    steps = contenders(device)
    expected = steps[race.OURS]()
    for name, step in steps.items():
        race.check_agreement(name, step(), expected)
    del expected
    wall, cpu = {name: [] for name in steps}, {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.process_time()
            seconds = timing.seconds(lambda step=step: (step(), dist.barrier()), 1, device)
            wall[name].append(1e3 * seconds)
            cpu[name].append(1e3 * (time.process_time() - start))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks; each has {timing.hardware(device)}")
        print(f"{'':<22}{'median ms':>10}{'range':>12}{'x ours':>8}{'CPU ms, rank 0':>16}")
        for name, times in wall.items():
            median, spread = statistics.median(times), f"{min(times):.0f}-{max(times):.0f}"
            ratio, busy = median / statistics.median(wall[race.OURS]), statistics.median(cpu[name])
            print(f"{name:<22}{median:>10.0f}{spread:>12}{ratio:>8.2f}{busy:>16.0f}")
    dist.destroy_process_group()


def one_of_two(rank, rounds, folder):
    os.environ["LOCAL_RANK"] = str(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    measure(rounds, init_method=f"file://{folder}/store", rank=rank, world_size=2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    if "RANK" in os.environ:
        measure(rounds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(one_of_two, (rounds, folder), nprocs=2)


if __name__ == "__main__":
    main()
