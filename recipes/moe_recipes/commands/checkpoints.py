"""inspect, convert, upcycle, average and export."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

import moe_layers
from moe_layers.options import ConfigError


def add_commands(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="describe a checkpoint; check that it is whole")
    inspect.add_argument(
        "path", help="a checkpoint of any known format, a folder of them, or a metrics file there"
    )
    inspect.add_argument("--norms", action="store_true", help="also show each expert's L2 norm")
    inspect.set_defaults(run=_inspect)
    convert = commands.add_parser(
        "convert",
        help="write a checkpoint's weights in another format",
        epilog="example: moe-layers convert Mixtral-8x7B-v0.1/ mixtral-megatron/",
    )
    convert.add_argument(
        "--to",
        metavar="FORMAT",
        help="safetensors, fairseq, megatron, transformers, or one that a package adds. "
        "Default: by the name's ending (.safetensors; .pt is fairseq), or else megatron",
    )
    convert.set_defaults(run=_convert)
    upcycle = commands.add_parser(
        "upcycle",
        help="make a dense checkpoint of either host, or of transformers, an MoE one",
        epilog="example: moe-layers upcycle runs/dense moe.pt num_experts=8 top_k=2",
    )
    upcycle.add_argument("--every", type=int, default=1, help="every n-th layer gets experts")
    upcycle.add_argument("--seed", type=int, default=1, help="draws the routers")
    upcycle.set_defaults(run=_upcycle)
    for command, needed in (
        (convert, "for Tutel and DeepSpeed"),
        (upcycle, "num_experts at least"),
    ):
        command.add_argument(
            "source", help="a checkpoint, a folder of them, or a Hugging Face name; it is only read"
        )
        command.add_argument("target")
        command.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="option=value",
            help=f"the layer's: {needed}",
        )
        command.add_argument("--overwrite", action="store_true", help="replace an existing target")
    average = commands.add_parser(
        "average",
        help="write the mean of several checkpoints of one model",
        epilog="example: moe-layers average checkpoint8.pt checkpoint9.pt -o mean.pt",
    )
    average.add_argument(
        "sources", nargs="+", metavar="CHECKPOINT", help="of either host, or of plain PyTorch"
    )
    average.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="TARGET",
        help="in the checkpoints' format, or one file if it ends in .safetensors",
    )
    average.add_argument("--overwrite", action="store_true", help="replace an existing target")
    average.set_defaults(run=_average)
    export = commands.add_parser(
        "export",
        help="write a trained language model as an ONNX file, and check it",
        epilog="example: moe-layers export runs/demo/fairseq model.onnx",
    )
    export.add_argument("source", help="a run's `out`, or a checkpoint of either host")
    export.add_argument("target", type=Path, help="the ONNX file")
    export.add_argument("--data", type=Path, help="fairseq: the folder with the model's dict.txt")
    export.add_argument("--overwrite", action="store_true", help="replace an existing file")
    export.set_defaults(run=_export)


def _export(args: argparse.Namespace) -> int:
    from moe_recipes.infer.export import export

    return export(args.source, args.target.expanduser(), args.data, args.overwrite)


def _inspect(args: argparse.Namespace) -> int:
    from moe_layers.monitoring.metrics import read_ends
    from moe_recipes.recipe.paths import expand_home
    from moe_recipes.report.finding import is_metrics_file, metrics_in

    path = expand_home(args.path)
    given = [path] if is_metrics_file(path) else []
    print(moe_layers.inspect_checkpoint(path.parent if given else args.path, norms=args.norms))
    for metrics in given or (metrics_in(path) if path.is_dir() else ()):
        try:
            first, last = read_ends(metrics) or ({}, {})
            course = " -> ".join(
                f"{one['loss']:.3f} at step {one['step']}" for one in (first, last)
            )
            print(f"{'metrics':<12}{metrics}: loss {course}")
        except ConfigError as error:  # the checkpoint is whole all the same
            print(f"{'metrics':<12}{error}")
    return 0


def _options(args: argparse.Namespace) -> dict[str, str]:
    if wrong := [word for word in args.overrides if "=" not in word]:
        raise ConfigError(f"{wrong[0]!r} is not an option: write option=value, as in top_k=2")
    return dict(word.split("=", 1) for word in args.overrides)


def _wrote(target: str, flags: list[str]) -> int:
    print(f"wrote {target}" + (f"\nits model's flags: {shlex.join(flags)}" if flags else ""))
    return 0


def _convert(args: argparse.Namespace) -> int:
    flags = moe_layers.convert_checkpoint(
        args.source, args.target, args.to, options=_options(args), overwrite=args.overwrite,
        serving_files=_serving_files(args.source),
    )  # fmt: skip
    if flags:
        _say_recipe_keys(args.target)
    return _wrote(args.target, flags)


def _serving_files(source: str) -> dict[str, bytes]:
    from moe_layers.convert import finding, hub  # these load torch
    from moe_recipes.run.pretrained.tokenizer import serving_files

    if hub.is_hub_name(source):
        return {}
    format, path = finding.find(source)
    return serving_files(path) if format.host == "megatron" else {}


def _say_recipe_keys(target: str) -> None:
    """On stderr, so that the flags stay the end of what a script reads."""
    from moe_layers.convert.finding import find  # these load torch
    from moe_layers.convert.host_flags import recipe_keys

    format, path = find(target)
    if keys := recipe_keys(format.read(path, None)):
        words = [*keys, f"train.init_from={target}"]
        print(f"a recipe's keys for it: {shlex.join(words)}", file=sys.stderr)


def _average(args: argparse.Namespace) -> int:
    flags = moe_layers.average_checkpoints(args.sources, args.output, overwrite=args.overwrite)
    return _wrote(args.output, flags)


def _upcycle(args: argparse.Namespace) -> int:
    flags = moe_layers.upcycle_checkpoint(
        args.source, args.target, _options(args),
        every=args.every, seed=args.seed, overwrite=args.overwrite,
    )  # fmt: skip
    return _wrote(args.target, flags)
