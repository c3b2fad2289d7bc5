"""Fills the page's template, which escapes all text."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from moe_layers.checkpoint.files.atomic import replacing
from moe_layers.monitoring.step_log import WINDOW, busiest_share, has_collapsed, starved_experts
from moe_layers.options import ConfigError
from moe_recipes.recipe.dumping import as_yaml
from moe_recipes.recipe.schema import Recipe
from moe_recipes.report import charts
from moe_recipes.report.history import OF_A_CORPUS, History, layer_names, read_history

_MARK = '<meta name="generator" content="moe-layers">'
_BUSIEST = 2  # experts that are named for each language
_NATS = "nats per token"
# By metric: the title, the axis and a note.
_CURVES = {
    "loss": ("Loss", _NATS, "Of each step's batch. A diamond is the latest held-out loss."),
    "valid_loss": ("Held-out loss", _NATS, "At the steps that were validated."),
    "bleu": ("BLEU", "mean of the pairs", "Of the held-out pairs, at each validation."),
    "lr": ("Learning rate", "rate", "That each step took."),
    "tokens_per_second": ("Throughput", "tokens per second", "Without saving and validation."),
    "tflops_per_device": ("Model TFLOP/s", "per device", "Recomputation does not count."),
    "grad_norm": ("Gradient norm", "before clipping", "Over all ranks."),
    "balance_loss": ("Balance loss", "mean of the layers", "1 is an even load."),
    "dropped": ("Dropped tokens", "share of choices", "Choices that found their expert full."),
    "mtp_loss": ("Multi-token prediction", _NATS, "The mean of its depths."),
    "indexer_loss": (
        "Indexers' loss", "KL from the attention", "A dotted line ends the dense stage."
    ),
    "indexer_recall": (
        "Indexers' recall", "share of weight", "Of dense attention's, in the chosen blocks."
    ),
}  # fmt: skip
_MOST_BLOCKS = 2048  # on a side of a layout's picture


def _layouts(recipe: Recipe) -> list[dict[str, Any]]:
    """The first head's, from a sequence's start. Layers that are alike share a picture."""
    if not (settings := recipe.attention):
        return []
    model, found = recipe.model, {}
    length = settings.max_seq_length or recipe.data.sequence_length
    for stack, depth in (("encoder", model.encoder_layers), ("decoder", model.layers)):
        for at in (at for at in range(depth) if settings.layers is None or at in settings.layers):
            layout = settings.layout(at, causal=stack == "decoder")
            blocks = layout.build(model.heads, min(-(-length // layout.block), _MOST_BLOCKS))[0]
            blocks = (blocks.tril() if stack == "decoder" else blocks).numpy()
            if (key := blocks.tobytes()) not in found:
                found[key] = {"layers": [], "live": blocks.mean(), "image": charts.layout(blocks)}
            found[key]["layers"].append(f"{stack} {at}" if recipe.translates else str(at))
    return list(found.values())


def _languages(loads: dict[str, list[int]]) -> list[dict[str, Any]]:
    """A row for each language. Its name stays text in the page, and so out of the picture."""
    rows = []
    for name, load in loads.items():
        busiest = sorted(range(len(load)), key=lambda expert: -load[expert])[:_BUSIEST]
        shares = [(expert, load[expert] / sum(load)) for expert in busiest]
        rows.append({"name": name, "image": charts.strip(load), "busiest": shares})
    return rows


def _experts(history: History) -> str:
    if history.recipe:
        moe = history.recipe.moe
        return f"{moe.top_k} of {moe.num_experts}" if moe else "dense"
    return ", ".join(map(str, sorted({load.shape[1] for load in history.loads}))) or "not logged"


def _run(number: int, history: History) -> dict[str, Any]:
    steps, layers = history.last["step"], []
    by_language = history.validated.get("tokens_per_expert", ())
    for at, (name, counts) in enumerate(zip(layer_names(history), history.loads, strict=True)):
        lately = counts[-max(WINDOW * len(counts) // steps, 1) :].sum(0).tolist()
        layers.append({
            "name": name,
            "languages": _languages(by_language[at]) if at < len(by_language) else [],
            "image": charts.load(counts, steps),
            "busiest": busiest_share(lately),
            "starved": starved_experts(lately),
            "collapsed": has_collapsed(lately),
        })  # fmt: skip
    speeds, tflops = map(history.curves.get, ("tokens_per_second", "tflops_per_device"))
    return history._asdict() | {
        "colour": charts.colour_of(number),
        "speed": speeds and statistics.median(speeds[1]),
        "tflops": tflops and statistics.median(tflops[1]),
        "layers": layers,
        "experts": _experts(history),
        "layouts": history.recipe and _layouts(history.recipe),
        "settings": history.recipe and as_yaml(history.recipe),
    }


def report(outs: Sequence[str], target: Path | None) -> int:
    """Write the page for these runs to `target`, by default in the first run's folder. Return 0."""
    histories = [read_history(out) for out in outs]
    target = target or histories[0].folder / "report.html"
    if target.is_file() and _MARK.encode() not in target.read_bytes():
        raise ConfigError(f"{target} exists and is no report: name another --output")
    if target.is_dir() or not target.parent.is_dir():
        raise ConfigError(f"{target} cannot be written: name a file in a folder that exists")
    curves = [
        {"title": title, "note": note, "image": image}
        for key, (title, label, note) in _CURVES.items()
        if (image := charts.curves(histories, key, label))
    ]
    keys = dict.fromkeys(key for one in histories for key in one.curves)
    corpora = {
        key.removeprefix(OF_A_CORPUS): charts.curves(histories, key, _NATS)
        for key in keys
        if key.startswith(OF_A_CORPUS)
    }
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        runs=[_run(*numbered) for numbered in enumerate(histories)], curves=curves, corpora=corpora
    )
    try:
        with replacing(target) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"{target} cannot be written ({error.strerror}): use --output") from None
    print(f"wrote {target}")
    return 0
