"""`moe-layers train` and `prepare`: make the data, run the host, show its progress."""

import collections
import contextlib
import functools
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from moe_layers.monitoring.metrics import (
    each_record,
    keep_steps_up_to,
    read_ends,
    timing_file,
    validation_file,
)
from moe_layers.monitoring.step_log import describe_speed
from moe_layers.options import ConfigError
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.languages import open_corpus
from moe_recipes.data.prepared import VERSION, describe
from moe_recipes.hosts import Host, find_host, word_for
from moe_recipes.quiet import quiet
from moe_recipes.recipe.conflicts import require_optional_keys
from moe_recipes.recipe.paths import expand_home
from moe_recipes.recipe.schema import Recipe
from moe_recipes.run import memory, resume
from moe_recipes.run.cluster import Node, on_every_rank, sbatch_script
from moe_recipes.run.launch import choose_device, count_gpus, describe_losses, run_with_progress
from moe_recipes.run.preparing import prepare
from moe_recipes.run.pretrained import start as pretrained

_TIMED_STEPS = 100


def checked_host(recipe: Recipe) -> Host:
    """Return the recipe's host, once it has accepted the recipe and is found to be installed."""
    host = find_host(recipe.host, installed=False)
    require_optional_keys(recipe, host.optional_keys)
    host.check(recipe)
    for logger in ("tensorboard", "wandb"):
        if getattr(recipe.train, logger) and not find_spec(logger):
            raise ModuleNotFoundError(name=logger)
    return find_host(recipe.host)


def _checked(recipe: Recipe) -> tuple[Host, Corpus]:
    """Make every check that needs neither torch nor the whole corpus."""
    host, corpus = checked_host(recipe), open_corpus(recipe, version=resume.data_version(recipe))
    if recipe.data.binarized:
        host.binarized_files(recipe)
    pretrained.check_source(recipe)
    resume.refuse_changes(recipe)
    corpus.check_beginning()
    host.vocab_size(recipe, corpus)
    return host, corpus


def _prepare(host: Host, corpus: Corpus, recipe: Recipe) -> None:
    # Leaving by an exception removes the half-written data.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with quiet():
            made = prepare(host, corpus, recipe, functools.partial(resume.refuse_changes, recipe))
    finally:
        signal.signal(signal.SIGTERM, before)
    pretrained.write_start(recipe)
    resume.save_settings(recipe, made.fingerprint, corpus.version)
    if corpus.version < VERSION and corpus.files:
        print("data: this run began in moe-layers 0.1, and reads as that did", file=sys.stderr)


def _verify_start(host: Host, recipe: Recipe) -> None:
    """On several nodes the host's ranks share this reading, as they load."""
    if host.checkpoint_format and recipe.parallel.nodes == 1:
        from moe_layers.convert.finding import latest_in  # it loads torch

        if latest_in(recipe.checkpoints):
            resume.verify_checkpoint(recipe.checkpoints)
        elif recipe.train.init_from and not recipe.model.from_checkpoint:
            resume.verify_checkpoint(expand_home(recipe.train.init_from))


def prepare_only(recipe: Recipe) -> int:
    """`moe-layers prepare`: make the run's data. Return 0."""
    host, corpus = _checked(recipe)
    with _locked(recipe):
        _prepare(host, corpus, recipe)
    print(f"the data is ready in {recipe.prepared}")
    return 0


def _rehearse(host: Host, recipe: Recipe, command: list[str], vocab_size: int) -> None:
    try:
        with quiet():
            host.rehearse(recipe, command, vocab_size)
    except ConfigError as error:
        raise ConfigError(f"{recipe.host} would refuse this run: {error}") from None


def dry_run(recipe: Recipe, node: Node, arguments: Sequence[str]) -> int:
    """Print the host's command, alone on stdout, and return 0. It needs no corpus and no GPU.

    A command that the host would refuse is refused. `arguments` are the user's own words, for the
    hint on how to prepare the data.
    """
    host, device = checked_host(recipe), choose_device(recipe, must_fit=False)
    pretrained.require_source(recipe)
    resume.refuse_changes(recipe)
    vocab_size = host.vocab_size(recipe, open_corpus(recipe, is_read=False))
    command = host.command(recipe, device, vocab_size)
    _rehearse(host, recipe, command, vocab_size)
    hidden = ["env", "CUDA_VISIBLE_DEVICES="] if device == "cpu" and count_gpus() else []
    print(shlex.join([*hidden, *on_every_rank(command, recipe, node)]))
    if not describe(recipe.prepared).fingerprint:
        first = shlex.join(["moe-layers", "prepare", *arguments])
        print(f"nothing was written. Its data comes from: {first}", file=sys.stderr)
    if recipe.stop_file.exists():
        print(f"remove {recipe.stop_file} first, or it stops after a step", file=sys.stderr)
    return 0


def write_sbatch(recipe: Recipe, path: Path, arguments: Sequence[str]) -> int:
    """Check the recipe, write a Slurm script for `train ARGUMENTS` to `path`, and return 0."""
    _checked(recipe)
    try:
        if path.exists() and "-m moe_recipes train" not in path.read_text(errors="replace"):
            raise ConfigError(f"--slurm {path} would replace another file: name a new one")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sbatch_script(recipe, arguments))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}): use another") from None
    print(f"wrote {path}. Submit it with your own --partition and --time:")
    print(shlex.join(["sbatch", word_for(path)]))
    return 0


def train(recipe: Recipe, node: Node) -> int:
    """Train or resume; return the exit status. Only node 0 locks `out` and prepares the data."""
    host, corpus = _checked(recipe)
    leads = node.rank == 0
    with _locked(recipe) if leads else contextlib.nullcontext():
        device = choose_device(recipe)
        vocab_size = host.vocab_size(recipe, corpus)
        if_out_of_memory = memory.require_room(recipe, host, vocab_size, device)
        _verify_start(host, recipe)
        if leads:
            recipe.stop_file.unlink(missing_ok=True)
            _prepare(host, corpus, recipe)
        done = host.saved_step(recipe)
        if done >= recipe.train.last_step:
            print(
                f"{recipe.out} is already at step {done}: raise train.steps, or use another `out`"
            )
        else:
            if leads:
                keep_steps_up_to(recipe.metrics, done or -1)  # step 0 is logged again
                if (validated := validation_file(recipe.metrics)).exists():
                    keep_steps_up_to(validated, done)
            command = host.command(recipe, device, vocab_size)
            try:
                if status := run_with_progress(command, recipe, done, node, if_out_of_memory):
                    return status
            finally:
                if leads:
                    recipe.stop_file.unlink(missing_ok=True)
    if leads:
        pretrained.remove_start(recipe)
        print(_summary(recipe))
    return 0


@contextlib.contextmanager
def _locked(recipe: Recipe) -> Iterator[None]:
    """Lock the run's folder. If the run is refused, the folders made for it are removed."""
    folder = recipe.folder.absolute()
    with contextlib.ExitStack() as stack:
        try:
            made = [one for one in (folder, *folder.parents) if not one.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", blocking=False))
        except Timeout:
            raise ConfigError(
                f"out={recipe.out} is in use by another run: wait, or use another"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"out={recipe.out} cannot be written ({error.strerror}): use another"
            ) from None
        try:
            yield
        finally:
            if [file.name for file in folder.iterdir()] == [".lock"]:
                (folder / ".lock").unlink()
                for one in made:
                    with contextlib.suppress(OSError):
                        one.rmdir()


def _summary(recipe: Recipe) -> str:
    if not (ends := read_ends(recipe.metrics)):
        return f"{recipe.metrics} holds no steps"
    first, last = ends
    lines = [
        f"{recipe.host}: loss {first['loss']:.3f} at step {first['step']} -> "
        f"{last['loss']:.3f} at step {last['step']}"
    ]
    if validated := [one for one in each_record(recipe.metrics) if "valid_loss" in one]:
        shown = {one["step"]: one["valid_loss"] for one in (validated[0], validated[-1])}
        course = " -> ".join(f"{loss:.4f} at step {step}" for step, loss in shown.items())
        lines.append(f"  held-out loss {course}")
        if by_corpus := validated[-1].get("valid_losses"):
            lines.append(f"  by corpus: {describe_losses(by_corpus)}")
    timed = collections.deque(each_record(timing_file(recipe.metrics)), _TIMED_STEPS)
    if speeds := [one for one in timed if "tokens_per_second" in one]:
        usual = sorted(speeds, key=lambda one: one["tokens_per_second"])[len(speeds) // 2]
        lines.append(f"  median of the last {len(speeds)} steps: {describe_speed(usual)}")
    if "backend" in last:
        lines.append(
            f"  back end: {last['backend']}; balance loss {last['balance_loss']:.3f} (1 is even)"
        )
    if last.get("dropped"):
        lines.append(f"  {last['dropped']:.1%} of the choices found their expert full")
    for number, load in enumerate(last.get("tokens_per_expert", ()), start=1):
        lines.append(f"  tokens per expert in MoE layer {number}: {' '.join(map(str, load))}")
    scored = [one for one in each_record(validation_file(recipe.metrics)) if "bleu" in one]
    if scored:
        best = max(reversed(scored), key=lambda one: one["bleu"])
        lines.append(f"  best held-out BLEU: {best['bleu']:.2f} at step {best['step']}")
    lines.append(f"  metrics, log and checkpoints: {recipe.out}")
    return "\n".join([*lines, f"  next: moe-layers eval|generate|report {shlex.quote(recipe.out)}"])
