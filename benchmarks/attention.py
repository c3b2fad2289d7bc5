"""Show that the sparse attention's time and memory follow the number of live blocks.

Forward and backward of causal BigBird: block 64, 2 random blocks, 8 heads of 64. Each length runs
in a process of its own, so that its peak memory is its own.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import time

import torch
import torch.nn.functional as F

from moe_layers import SparseAttention, layouts

HEADS, DIM = 8, 64
LONGEST_DENSE = 8192  # dense attention takes too long after this


def peak_mib(device):
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return torch.cuda.max_memory_allocated() / 2**20


def median_ms(attend, length, args):
    factory = {"device": args.device, "dtype": getattr(torch, args.dtype), "requires_grad": True}
    tensors = [torch.randn(1, HEADS, length, DIM, **factory) for _ in range(3)]
    times = []
    for _ in range(args.rounds + 1):
        start = time.perf_counter()
        torch.autograd.grad(attend(*tensors), tensors, tensors[0])
        torch.get_device_module(args.device).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def measure(length, args):
    layout = layouts.BigBird(block=64, num_random_blocks=2, attention="unidirectional")
    attention = SparseAttention(layout, HEADS, length, backend=args.backend)
    median_ms(attention, 64, args)  # builds the kernels
    idle = peak_mib(args.device)
    sparse = median_ms(attention, length, args)
    memory, live, dense = peak_mib(args.device) - idle, int(attention.layout.sum()), ""
    if length <= LONGEST_DENSE:
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        dense = f"{median_ms(attend, length, args):.0f}"
    per_block = f"{1e3 * sparse / live:.0f} | {memory:.0f} | {1024 * memory / live:.0f}"
    return f"| {length} | {live} | {sparse:.0f} | {per_block} | {dense} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 40960])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| tokens | live blocks | ms | µs per block | peak MiB | KiB per block | dense ms |")
    print("|---" * 7 + "|")
    for length in args.lengths:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (length, args)))


if __name__ == "__main__":
    main()
