"""The command's flags, which need no torch, and what it does with them."""

import argparse
import json
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

from moe_layers import MoEConfig
from moe_layers.config import BACKENDS
from moe_layers.options import ConfigError, suggest
from moe_recipes.commands.values import at_least


def add_parser(commands: Any) -> None:
    """Add `bench` to `commands`, the subparsers of `moe-layers`."""
    bench = commands.add_parser(
        "bench",
        help="time the layer or the attention on your shape, beside the installed peers",
        epilog="example: moe-layers bench layer --tokens 4096 --experts 32 --dtype bfloat16",
    )
    bench.set_defaults(run=run)
    kinds = bench.add_subparsers(dest="kind", required=True)
    layer = kinds.add_parser("layer", help="SwiGLU, dropless, routing included")
    attention = kinds.add_parser("attention", help="causal")
    attention.add_argument(
        "--layout", default="bigbird", help="a mode of docs/attention.md, or indexer"
    )
    attention.add_argument(
        "--keys", type=at_least(1), help="that a query sees with window or topk (default: 1024)"
    )
    attention.add_argument("--key-heads", type=at_least(1), help="default: --heads")
    of_layer = {"tokens": 2048, "model-dim": 512, "hidden-dim": 128, "experts": 64, "top-k": 8}
    of_attention = {"tokens": 8192, "heads": 8, "head-dim": 64, "block": 64}
    for kind, sizes in (
        (layer, of_layer | {"rounds": 15}),
        (attention, of_attention | {"rounds": 5}),
    ):
        for name, default in sizes.items():
            kind.add_argument(
                f"--{name}", type=at_least(1), default=default, help=f"default: {default}"
            )
        kind.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
        kind.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
        kind.add_argument("--backend", choices=BACKENDS, default="auto")
        kind.add_argument("--forward-only", action="store_true", help="as in decoding")
        kind.add_argument("--peers", nargs="*", help="only these (default: all that are installed)")
        kind.add_argument("--tune", action="store_true", help="time the candidates, keep the best")
        kind.add_argument(
            "--cuda-graph", action="store_true", help="also time it in a CUDA graph, without Python"
        )
        kind.add_argument("--json", type=Path, help="write the figures to this file too")


def _device(name: str | None) -> Any:
    import torch

    known = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    name = {None: known[min(1, len(known) - 1)], "cuda": "cuda:0"}.get(name, name)
    if name not in known:
        raise ConfigError(f"--device {name} is not here: use {' or '.join(known)}")
    if (device := torch.device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def _chosen(wanted: list[str] | None, known: tuple[str, ...]) -> tuple[str, ...]:
    """A peer's first word stands for all of its settings, and its last for one."""
    words = {name: {*name.lower().split()} for name in known}
    every_word = set().union(*words.values())
    for word in (word for word in wanted or () if word.lower() not in every_word):
        raise ConfigError(f"--peers {word} is not known: {suggest(word, every_word)}")
    return tuple(n for n in known if wanted is None or words[n] & {*map(str.lower, wanted)})


def run(args: argparse.Namespace) -> int:
    """Run the benchmark that `args` describes, and print its table. Returns the exit status."""
    import torch

    from moe_layers.kernels.select import BackendError
    from moe_recipes.bench import attention, layer, race

    device, dtype = _device(args.device), getattr(torch, args.dtype)
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise ConfigError(f"--json {args.json} cannot be written: name a file in a folder")
    if args.cuda_graph and device.type != "cuda":
        raise ConfigError("--cuda-graph needs --device cuda: leave it out on a CPU")
    has_tiles = device.type == "cuda" or args.backend == "triton"  # in Triton's interpreter
    has_matmuls = not has_tiles and args.kind == "layer" and args.backend != "torch"
    if args.tune and not (has_matmuls or (has_tiles and dtype != torch.float32)):
        raise ConfigError(
            "--tune needs --device cuda and a half --dtype, or the layer's cpp back end: "
            "nothing else has candidates"
        )
    if args.tune:
        os.environ["MOE_LAYERS_TUNE"] = "1"
    warnings.filterwarnings("ignore", "(?!moe-layers)")

    def save(report: race.Report) -> None:
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")

    how = {"rounds": args.rounds, "backward": not args.forward_only, "cuda_graph": args.cuda_graph}
    # A file is rewritten as the figures come in. A pipe or a terminal gets the last report alone.
    if args.json and not (args.json.is_fifo() or args.json.is_char_device()):
        how["save"] = save
    logging.disable(logging.WARNING)  # the peers'
    try:
        if args.kind == "layer":
            sizes = (args.model_dim, args.hidden_dim, args.experts, args.top_k)
            config, peers = (
                MoEConfig(*sizes, backend=args.backend),
                _chosen(args.peers, (*layer.PEERS,)),
            )
            report = layer.measure(config, args.tokens, dtype, device, peers=peers, **how)
        else:
            pattern = attention.layout_named(args.layout, args.block, args.keys)
            how["key_heads"] = args.key_heads
            shape = (args.heads, args.tokens, args.head_dim)
            peers = _chosen(args.peers, (attention.DENSE, attention.FLEX))
            report = attention.measure(
                pattern, shape, dtype, device, peers=peers, backend=args.backend, **how
            )
    except (BackendError, torch.OutOfMemoryError, ValueError) as error:
        raise ConfigError(str(error)) from None
    except RuntimeError as error:
        if not re.search("allocate memory|overflow", str(error)):
            raise
        raise ConfigError("that shape does not fit in memory: use smaller sizes") from None
    finally:
        logging.disable(logging.NOTSET)
    print(race.table(report))
    save(report)
    return 0
