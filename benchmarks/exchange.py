"""The all-to-all's share of a step on the fine shape, with and without overlap.

    torchrun --standalone --nproc-per-node 2 benchmarks/exchange.py

The share is the part of a forward and backward pass that the same ranks save when each holds all
the experts, and so sends nothing.
"""

import os
import statistics
import time

import torch
import torch.distributed as dist

from moe_layers import Exchange, Groups, MoE, MoEConfig

ROUNDS = 11


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    groups = Groups.create(expert=dist.get_world_size())
    layers = {
        name: MoE(
            MoEConfig(512, 128, 64, 8, exchange=Exchange(chunks=chunks)), split, device=device
        )
        for name, split, chunks in (
            ("no all-to-all", None, 1),
            ("without overlap", groups, 1),
            ("with overlap (2 chunks)", groups, 2),
        )
    }
    x = torch.randn(2048, 512, device=device, requires_grad=True)
    times, waits = {name: [] for name in layers}, {name: [] for name in layers}
    for _ in range(ROUNDS + 1):
        for name, layer in layers.items():
            dist.barrier()
            start, out = time.perf_counter(), layer(x)
            torch.autograd.grad(out.hidden, [x, *layer.parameters()], x)
            torch.get_device_module(device).synchronize()
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
            waits[name].append(1e3 * out.stats.exchange_seconds)
    alone = statistics.median(times["no all-to-all"][1:])
    for name, (_, *kept) in times.items() if dist.get_rank() == 0 else ():
        median = statistics.median(kept)
        print(
            f"{name:<26}{median:5.0f} ms ({min(kept):.0f}-{max(kept):.0f}), share "
            f"{1 - alone / median:.0%}; forward waits {statistics.median(waits[name]):.1f} ms"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
