"""Peak memory of converting and resharding a large checkpoint. See docs/converting.md.

Each step runs in a process of its own. Linux alone: it reads /proc.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import moe_layers
from moe_layers import Groups, MoE, MoEConfig
from moe_layers.checkpoint import loading, saving
from moe_layers.checkpoint.files import safetensors
from moe_layers.checkpoint.lazy import LazyTensor, derived
from moe_layers.checkpoint.weights import Weights
from moe_layers.convert import converting, inspecting
from moe_layers.convert.formats.fairseq import FairseqFormat

EXPERTS = 8


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(action):
    """Bytes above what the process held before, and seconds."""
    derived(
        lambda tensor: torch.cat([tensor.mT * 2]), LazyTensor.of(torch.ones(2, 2))
    )  # torch's imports
    Path("/proc/self/clear_refs").write_text("5")
    idle, start = kilobytes("VmRSS"), time.perf_counter()
    action()
    return 1024 * (kilobytes("VmHWM") - idle), time.perf_counter() - start


def ones(*shape):
    return LazyTensor.of(torch.ones(()).expand(shape))


def write_mixtral(folder, layers, width):
    config = {
        "model_type": "mixtral", "vocab_size": 128, "hidden_size": width, "num_attention_heads": 4,
        "intermediate_size": 2 * width, "num_hidden_layers": layers, "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": True, "num_key_value_heads": 4,
    }  # fmt: skip
    tensors = {"model.embed_tokens.weight": ones(128, width), "model.norm.weight": ones(width)}
    for layer in (f"model.layers.{index}." for index in range(layers)):
        tensors |= {f"{layer}self_attn.{x}_proj.weight": ones(width, width) for x in "qkvo"}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}{norm}.weight"] = ones(width)
        tensors[f"{layer}block_sparse_moe.gate.weight"] = ones(EXPERTS, width)
        for expert in (f"{layer}block_sparse_moe.experts.{at}." for at in range(EXPERTS)):
            tensors |= {f"{expert}{x}.weight": ones(2 * width, width) for x in ("w1", "w3")}
            tensors[f"{expert}w2.weight"] = ones(width, 2 * width)
    folder.mkdir()
    safetensors.write(folder / "model.safetensors", tensors, {})
    (folder / "config.json").write_text(json.dumps(config))


def write_dense_fairseq(path, layers, width):
    tensors = {}
    for layer in (f"decoder.layers.{index}." for index in range(layers)):
        tensors[f"{layer}self_attn.out_proj.weight"] = ones(width, width)
        tensors[f"{layer}fc1.weight"] = ones(3 * width, width)
        tensors[f"{layer}fc2.weight"] = ones(width, 3 * width)
    FairseqFormat().write(Weights("fairseq", tensors, {"arch": "transformer_lm"}), path)


def call(name, *arguments):
    return peak_of(lambda: getattr(moe_layers, name)(*arguments))


def reshard(rank, ranks, layout, root, layers, width):
    """Load the latest checkpoint, if there is one, and save the next. The model counts as idle."""
    dist.init_process_group(
        "gloo", f"file://{root}.{ranks}{layout[0]}", world_size=ranks, rank=rank
    )
    config, groups = MoEConfig(width, 2 * width, EXPERTS), Groups.create(*layout)
    model = nn.ModuleList(MoE(config, groups, init=nn.init.ones_) for _ in range(layers))

    def action():
        step = loading.load_checkpoint(root, model, missing_ok=True).step
        saving.save_checkpoint(root, step + 1, model, keep=1)

    return peak_of(action)


def measure(folder, layers, width):
    """Yields each step's name, its peak in multiples of one layer's experts, and its seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", converting.__name__, inspecting.__name__])

    def run(name, function, *calls):
        with context.Pool(len(calls)) as pool:
            peak, seconds = max(pool.starmap(function, calls, 1))
        return name, peak / (EXPERTS * 6 * width**2 * 4), seconds

    write_mixtral(folder / "mixtral", layers, width)
    names = ["mixtral", "megatron", "merged.safetensors", "back"]
    for source, target, to in zip(names, names[1:], (None, None, "transformers"), strict=False):
        arguments = ("convert_checkpoint", folder / source, folder / target, to)
        yield run(f"{source} -> {target}", call, arguments)
    yield run("inspect megatron", call, ("inspect_checkpoint", folder / "megatron"))
    for name in ("mixtral", "megatron", "back"):
        shutil.rmtree(folder / name)
    write_dense_fairseq(folder / "dense.pt", layers, width)
    arguments = (folder / "dense.pt", folder / "moe.pt", {"num_experts": EXPERTS})
    yield run("upcycle fairseq", call, ("upcycle_checkpoint", *arguments))
    for ranks, layout in ((2, (2, 1)), (1, (1, 1)), (2, (1, 2))):
        calls = [(rank, ranks, layout, folder / "run", layers, width) for rank in range(ranks)]
        yield run(f"load and save at expert {layout[0]}, tensor {layout[1]}", reshard, *calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--width", type=int, default=1024)
    args = parser.parse_args()
    print(f"one layer's experts: {EXPERTS * 6 * args.width**2 * 4 / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        for name, peak, seconds in measure(Path(folder), args.layers, args.width):
            print(f"{name:<42}{peak:5.2f} layers {seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
