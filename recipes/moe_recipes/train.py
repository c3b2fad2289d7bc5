"""`moe-layers train`: prepare the text, run the host, show its progress."""

import contextlib
import shutil
from collections.abc import Iterator

from filelock import FileLock, Timeout

from moe_layers.options import ConfigError
from moe_recipes import resume
from moe_recipes.hosts import Host, find_host
from moe_recipes.launch import choose_device, run_with_progress
from moe_recipes.metrics import keep_steps_up_to, read_metrics
from moe_recipes.schema import Recipe
from moe_recipes.text import Corpus, load_corpus


def train(recipe: Recipe) -> int:
    """Returns the exit status."""
    corpus = load_corpus(recipe)
    resume.refuse_changes(recipe, corpus)
    host = find_host(recipe.host)
    host.check(recipe)
    device = choose_device(recipe)
    with _owning(recipe):
        done = host.saved_step(recipe)
        if done >= recipe.train.last_step:
            print(
                f"{recipe.out} is already at step {done}: raise train.steps, or use another `out`"
            )
        else:
            prepare_data(host, corpus, recipe)
            resume.remember(recipe, corpus)
            keep_steps_up_to(recipe.metrics, done)
            if status := run_with_progress(host.command(recipe, device), recipe, done):
                return status
    print(_summary(recipe))
    return 0


@contextlib.contextmanager
def _owning(recipe: Recipe) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            recipe.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(recipe.folder / ".lock", blocking=False))
        except Timeout:
            raise ConfigError(
                f"out={recipe.out} is in use by another run: wait, or use another"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"out={recipe.out} cannot be written ({error.strerror}): use another"
            ) from None
        yield


def prepare_data(host: Host, corpus: Corpus, recipe: Recipe) -> None:
    marker, wanted = (
        recipe.prepared / "prepared-by-moe-layers",
        f"{recipe.host} {corpus.fingerprint}",
    )
    if marker.exists():
        if marker.read_text() == wanted:
            return
        shutil.rmtree(recipe.prepared)
    elif recipe.prepared.exists() and any(recipe.prepared.iterdir()):
        raise ConfigError(f"{recipe.prepared} holds files that are not ours: use another `out`")
    recipe.prepared.mkdir(exist_ok=True)
    marker.write_text("unfinished")
    host.write_data(corpus, recipe.prepared)
    marker.write_text(wanted)


def _summary(recipe: Recipe) -> str:
    records, _ = read_metrics(recipe.metrics)
    if not records:
        return f"{recipe.metrics} holds no steps"
    first, last = records[0], records[-1]
    lines = [
        f"{recipe.host}: loss {first['loss']:.3f} at step {first['step']} -> "
        f"{last['loss']:.3f} at step {last['step']}"
    ]
    if "backend" in last:
        lines.append(
            f"  back end: {last['backend']}; balance loss {last['balance_loss']:.3f} (1 is even)"
        )
    if last.get("dropped"):
        lines.append(f"  {last['dropped']:.1%} of the choices found their expert full")
    for number, load in enumerate(last.get("tokens_per_expert", ()), start=1):
        lines.append(f"  tokens per expert in MoE layer {number}: {' '.join(map(str, load))}")
    return "\n".join([*lines, f"  metrics, log and checkpoints: {recipe.out}"])
