"""The layer beside the bound and every installed peer, on each kind of work.

`moe-layers bench layer` does the same for one shape. See docs/performance.md.
"""

import argparse
import contextlib
import json
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from moe_layers import MoEConfig
from moe_recipes.bench import layer, race

# tokens, model_dim, hidden_dim, experts, k
COARSE, FINE = (2048, 512, 1024, 8, 2), (2048, 512, 128, 64, 8)
QWEN, WIDE, SMALL = (1024, 2048, 768, 16, 4), (512, 4096, 1792, 8, 2), (1, 256, 512, 8, 2)
ALONE, DECODING = {"peers": ()}, {"backward": False}
CASES = {
    "coarse": (COARSE, {"crowded": True}),
    "fine": (FINE, {}),
    "between": ((2048, 512, 384, 24, 4), {}),
    "odd widths": ((1900, 600, 280, 20, 3), {}),
    "Qwen3's widths": (QWEN, {}),
    "wide": (WIDE, {}),
    "ten times the tokens": ((20480, *FINE[1:]), ALONE | {"rounds": 3}),
    "eight times the experts": ((2048, 512, 128, 512, 8), ALONE | {"rounds": 5}),
    "small, 1 token": (SMALL, DECODING),
    "small, 4 tokens": ((4, *SMALL[1:]), DECODING),
    "small, 16 tokens": ((16, *SMALL[1:]), DECODING),
    "coarse, 1 token": ((1, *COARSE[1:]), DECODING),
    "coarse, 16 tokens": ((16, *COARSE[1:]), DECODING),
    "fine, 1 token": ((1, *FINE[1:]), DECODING),
    "fine, 16 tokens": ((16, *FINE[1:]), DECODING),
    "Qwen3's widths, 1 token": ((1, *QWEN[1:]), DECODING),
    "wide, 1 token": ((1, *WIDE[1:]), DECODING),
}


@contextlib.contextmanager
def busy(count):
    """Other processes that want a core each, and end with this one."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    others = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def chart(reports, path):
    from matplotlib.figure import Figure

    shown = {
        name: report["results"]
        for name, report in reports.items()
        if len(report["results"]) > 3 and "token" not in name  # decoding's ratios would dwarf these
    }
    names = [name for name in next(iter(shown.values())) if not name.startswith("our")]
    figure = Figure(figsize=(14, 4), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(names)
    for number, name in enumerate(names):
        ratios = [
            one[name]["ms"] / one[race.OURS]["ms"] if name in one else 0 for one in shown.values()
        ]
        places = [at + (number - len(names) / 2 + 0.5) * width for at in range(len(shown))]
        axes.bar(places, ratios, width, label=name)
    axes.set_xticks(range(len(shown)), [name.replace(", ", ",\n") for name in shown])
    axes.set_ylabel("time / ours (lower is faster)")
    axes.legend(loc="upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=5, metavar=("T", "MODEL", "HIDDEN", "E", "K"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--busy", type=int, default=0, help="run beside this many busy processes")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="a PNG file")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "(?!moe-layers)")
    cases = (
        {"yours": (args.shape, {})} if args.shape else {name: CASES[name] for name in args.cases}
    )
    reports = {}
    for name, ((tokens, *sizes), options) in cases.items():
        how = (getattr(torch, args.dtype), torch.device(args.device))
        with busy(args.busy):
            options = {"rounds": args.rounds} | options
            reports[name] = layer.measure(MoEConfig(*sizes), tokens, *how, **options)
        print(f"{name}: {race.table(reports[name])}\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(reports, indent=1))
    if args.chart:
        chart(reports, args.chart)


if __name__ == "__main__":
    main()
