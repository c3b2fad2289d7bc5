"""The commands that take a recipe: train, prepare, verify, plan and recipes."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from moe_layers.options import ConfigError
from moe_recipes.commands.values import at_least, memory_size
from moe_recipes.plan.hardware import Hardware

# The fields of `Hardware` that have a default of their own, with their types and meanings.
_HARDWARE = {
    "headroom": (at_least(0.0, 0.9), "SHARE", "of the memory that stays free"),
    "tflops": (at_least(0.001), "TFLOP/S", "that a device sustains in large matmuls"),
    "memory_bandwidth": (at_least(0.001), "GB/S", "of a device's own memory"),
    "within_nodes": (at_least(0.001), "GB/S", "that each device can send within its node"),
    "between_nodes": (at_least(0.001), "GB/S", "that each device can send to other nodes"),
}


def add_commands(commands: Any) -> None:
    """Add these commands to `commands`, the subparsers of `moe-layers`."""

    def add(name: str, run: Any, help: str, example: str, **of_recipe: Any) -> Any:
        command = commands.add_parser(
            name, help=help, description=help, epilog=f"example: moe-layers {name} {example}"
        )
        command.add_argument("recipe", help="a YAML file, or a bundled recipe's name", **of_recipe)
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        command.set_defaults(run=run, shrink=False)
        return command

    recipes = add(
        "recipes", _recipes, "list the bundled recipes, or show one", "fairseq_lm_tiny > my.yaml",
        nargs="?",
    ).add_mutually_exclusive_group()  # fmt: skip
    recipes.add_argument("--resolved", action="store_true", help="with all that it inherits")
    recipes.add_argument("--schema", action="store_true", help="print the JSON Schema")
    recipes.add_argument("--keys", action="store_true", help="print every key with its meaning")

    train = add(
        "train", _train, "train a recipe, or resume it", "fairseq_lm_tiny data.text=book.txt"
    )
    train.add_argument("--node-rank", type=at_least(0), help="this node's number, from 0")
    train.add_argument("--master", metavar="HOST[:PORT]", help="the address of node 0")
    instead = train.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="only print the host's command")
    instead.add_argument(
        "--slurm", nargs="?", const="", metavar="FILE",
        help="only write an sbatch script (default: OUT/train.sbatch)",
    )  # fmt: skip
    prepare = add(
        "prepare", _prepare, "only prepare a recipe's data", "fairseq_lm_tiny data.text=books/"
    )
    for command in (train, prepare):
        command.add_argument(
            "--shrink", action="store_true", help="use a tiny model, one process and a sample text"
        )

    verify = add(
        "verify", _verify, "check that a parallel layout gives the gradients of one process",
        "megatron_gpt_tiny parallel.expert=2 parallel.tensor=2",
    )  # fmt: skip
    verify.add_argument(
        "--shrink", action="store_true", help="use a tiny model on this parallel layout"
    )
    verify.add_argument("--steps", type=at_least(1), default=3, help="how many steps to compare")

    plan = add(
        "plan", _plan, "count parameters; compare parallel layouts, or recommend the fastest",
        "megatron_mixtral_8x7b --devices 64 --memory 80GB --per-node 8",
    )  # fmt: skip
    plan.add_argument("--devices", type=at_least(1, 2**18), help="default: the recipe's")
    plan.add_argument("--json", action="store_true")
    hardware = plan.add_argument_group(
        "recommending", "--memory gives the five layouts that fit with the least estimated step "
        "time. A key that you override stays fixed.",
    )  # fmt: skip
    hardware.add_argument("--memory", type=memory_size, metavar="SIZE", help="a device's, as 80GB")
    hardware.add_argument(
        "--per-node", type=at_least(1, 1024), metavar="N",
        help="devices in a node (default: as in a recipe for several nodes, or else 8)",
    )  # fmt: skip
    for name, (kind, unit, meaning) in _HARDWARE.items():
        meaning += f" (default: {Hardware._field_defaults[name]:g})"
        hardware.add_argument(_flag(name), type=kind, metavar=unit, help=meaning)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextlib.contextmanager
def _loaded(args: argparse.Namespace, shrink: bool = False) -> Iterator[Any]:
    """Yield the recipe. A `ConfigError` from within gets the recipe's name in front."""
    from moe_recipes.recipe.loading import load
    from moe_recipes.run.pretrained.keys import with_checkpoints_keys

    overrides, takes_model = args.overrides, False
    if shrink:  # the user's own keys come last, and may alter the small copy
        from moe_recipes.check.shrinking import trial_overrides

        needed = [word for word in overrides if word.startswith(("host=", "out="))]
        whole = load(args.recipe, needed)
        overrides, takes_model = [*trial_overrides(whole), *overrides], whole.model.from_checkpoint
    recipe = load(args.recipe, overrides, with_checkpoints_keys)
    try:
        if takes_model and recipe.train.init_from:
            raise ConfigError(
                "train.init_from cannot be used with --shrink, whose model is not the "
                "checkpoint's: drop one. For a short trial of the checkpoint, add train.steps=2"
            )
        yield recipe
    except ConfigError as error:
        raise ConfigError(f"{args.recipe}: {error}") from None


def _recipes(args: argparse.Namespace) -> int:
    from moe_recipes.commands import reference
    from moe_recipes.recipe import dumping, loading

    if args.recipe == "show" and args.overrides:
        args.recipe = args.overrides.pop(0)
    if args.schema or args.keys:
        print(reference.json_schema() if args.schema else reference.markdown(), end="")
    elif args.recipe in (None, "list"):
        print(reference.listing())
    elif args.resolved or args.overrides:
        with _loaded(args) as recipe:
            print(dumping.as_yaml(recipe), end="")
    else:
        print(loading.text_of(args.recipe), end="")
    return 0


def _train(args: argparse.Namespace) -> int:
    from moe_recipes.recipe.paths import expand_home
    from moe_recipes.run import train
    from moe_recipes.run.cluster import find_node

    if args.slurm and "=" in args.slurm:  # an override, which argparse took for the file
        args.overrides, args.slurm = [*args.overrides, args.slurm], ""
    arguments = [args.recipe, *args.overrides, *["--shrink"] * args.shrink]
    with _loaded(args, args.shrink) as recipe:
        if args.slurm is not None:
            if args.master or args.node_rank is not None:
                raise ConfigError("Slurm chooses --master and --node-rank: leave them out")
            path = expand_home(args.slurm) if args.slurm else recipe.folder / "train.sbatch"
            return train.write_sbatch(recipe, path, arguments)
        node = find_node(recipe, args.node_rank, args.master, strict=not args.dry_run)
        return train.dry_run(recipe, node, arguments) if args.dry_run else train.train(recipe, node)


def _prepare(args: argparse.Namespace) -> int:
    from moe_recipes.run.train import prepare_only

    with _loaded(args, args.shrink) as recipe:
        return prepare_only(recipe)


def _verify(args: argparse.Namespace) -> int:
    from moe_recipes.check.verify import verify

    with _loaded(args) as recipe:
        return verify(recipe, args.steps, args.shrink)


def _plan(args: argparse.Namespace) -> int:
    from moe_recipes.plan import recommending, table

    given = {name: getattr(args, name) for name in ("per_node", *_HARDWARE)}
    given = {name: value for name, value in given.items() if value is not None}
    if args.memory:
        request = recommending.read_request(args.recipe, args.overrides)
        _warn_of_placeholders(request.recipe)
        hardware = recommending.hardware_for(request, args.devices, args.memory, given)
        return recommending.recommend(request, hardware, args.json)
    for name in given:
        raise ConfigError(f"{_flag(name)} needs a device's memory too: add --memory, such as 80GB")
    with _loaded(args) as recipe:
        _warn_of_placeholders(recipe)
        return table.plan(recipe, args.devices, args.json)


def _warn_of_placeholders(recipe: Any) -> None:
    if recipe.model.from_checkpoint and not recipe.train.init_from:
        print("these sizes are placeholders: give train.init_from", file=sys.stderr)
