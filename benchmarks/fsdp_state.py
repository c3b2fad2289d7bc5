"""What one of 4 ranks holds between steps, with and without `fully_shard`.

That is the weights, their gradients and AdamW's moments, counted by the bytes of their storages.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from moe_layers import Groups, MoE, MoEConfig, fully_shard, sync_gradients
from moe_layers.parallel.dtensors import local_of

RANKS = 4


class Block(nn.Module):
    def __init__(self, width, groups):
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.moe = MoE(MoEConfig(width, width // 2, num_experts=8), groups)

    def forward(self, x):
        return x + self.moe(self.dense(x)).hidden


def mebibytes_held(width, groups, sharded):
    model = nn.Sequential(*(Block(width, groups) for _ in range(4)))
    for module in (*model, model) if sharded else ():
        fully_shard(module, groups)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(32, width)).square().mean().backward()
    sync_gradients(model, groups)
    optimizer.step()
    tensors = [*model.parameters(), *(weight.grad for weight in model.parameters())]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    storages = [local_of(tensor).untyped_storage() for tensor in tensors]
    held = torch.tensor(sum({one.data_ptr(): one.nbytes() for one in storages}.values()) / 2**20)
    dist.all_reduce(held, dist.ReduceOp.MAX)
    return held.item()


def measure(rank, store, width):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    lines, whole = ["expert  without FSDP  with FSDP  of one process"], None
    for expert in (1, 2, 4):
        groups = Groups.create(expert)
        plain, sharded = (mebibytes_held(width, groups, fsdp) for fsdp in (False, True))
        whole = whole or plain
        lines.append(f"{expert:6}{plain:10.1f} MiB{sharded:7.1f} MiB{sharded / whole:16.1%}")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    width = parser.parse_args().width
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store", width), nprocs=RANKS)


if __name__ == "__main__":
    main()
