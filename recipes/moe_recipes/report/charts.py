"""Charts as `data:` URLs, so that the page needs no other file. None holds a user's text."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator, PercentFormatter

from moe_recipes.report.history import History

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_BUSIEST = 4  # times an even share


def colour_of(run: int) -> str:
    """Return the colour of the run with this index."""
    return _COLOURS[run % len(_COLOURS)]


def _address(figure: Figure, kind: str) -> str:
    figure.savefig(file := io.BytesIO(), format=kind, dpi=160)
    media = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media};base64,{base64.b64encode(file.getvalue()).decode()}"


def _axes(width: float, height: float, across: str, up: str) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure, axes


def curves(runs: Sequence[History], key: str, label: str) -> str | None:
    """Return a chart of the metric `key` in all runs, or None if none has it."""
    if not any(key in run.curves for run in runs):
        return None
    figure, axes = _axes(5, 3, "step", label)
    for number, run in enumerate(runs):
        steps, values = run.curves.get(key, ([], []))
        colour = colour_of(number)
        axes.plot(steps, values, color=colour, linewidth=1.3, marker="." * (len(steps) < 30))
        if key == "loss" and run.held_out:
            axes.plot(run.held_out["step"], run.held_out["loss"], "D", color=colour, mec="white")
        sparse = run.recipe and run.recipe.attention
        if key.startswith("indexer_") and sparse and 0 < sparse.dense_steps < run.last["step"]:
            axes.axvline(sparse.dense_steps + 0.5, color=colour, linewidth=1, linestyle=":")
    if key == "dropped":
        axes.set_ylim(-0.0005, max(axes.get_ylim()[1], 0.01) if axes.dataLim.y1 > 0 else 0.01)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif key in ("tokens_per_second", "tflops_per_device", "lr"):
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _address(figure, "svg")


def load(counts: Any, steps: int) -> str:
    """Return a heat map of one layer's `counts` [points, experts], which span `steps` steps."""
    experts = counts.shape[1]
    shares = counts * experts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure, axes = _axes(5, 2.4, "step", "expert")
    image = axes.imshow(
        shares.T, aspect="auto", origin="lower", interpolation="nearest", cmap="RdBu_r",
        norm=TwoSlopeNorm(1, 0, _BUSIEST), extent=(0.5, steps + 0.5, -0.5, experts - 0.5),
    )  # fmt: skip
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.colorbar(image, label="x an even share", ticks=[0, 1, _BUSIEST], extend="max")
    return _address(figure, "png")


def strip(counts: Sequence[int]) -> str:
    """Return a picture with a pixel for each expert's `counts`, in the colours of `load`."""
    shares = np.array([counts]) * len(counts) / max(sum(counts), 1)
    colours = colormaps["RdBu_r"](TwoSlopeNorm(1, 0, _BUSIEST)(np.minimum(shares, _BUSIEST)))
    imsave(file := io.BytesIO(), colours, format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def layout(blocks: Any) -> str:
    """Return a picture of an attention layout: `blocks` is bool [query blocks, key blocks]."""
    figure, axes = _axes(3, 3, "key block", "query block")
    axes.imshow(blocks, cmap="Blues", vmin=0, vmax=1.2, interpolation="antialiased")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _address(figure, "png")
