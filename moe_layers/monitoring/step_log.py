"""What a host does with each step's record: files, TensorBoard, and a warning of collapse."""

import collections
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moe_layers.monitoring.metrics import MetricsWriter, timing_file
from moe_layers.options import ConfigError

WINDOW = 20  # steps
_STARVED = 0.1  # of an even share


def busiest_share(load: Sequence[float]) -> float:
    """Return the largest of `load`, the tokens per expert, as a multiple of an even share."""
    return max(load) * len(load) / max(sum(load), 1)


def starved_experts(load: Sequence[float]) -> int:
    """Return how many experts got under a tenth of an even share of `load`."""
    return sum(count * len(load) < _STARVED * sum(load) for count in load)


def has_collapsed(load: Sequence[float]) -> bool:
    """Return whether half of the experts are starved, among enough tokens to rule out chance."""
    return sum(load) >= 20 * len(load) and 2 * starved_experts(load) >= len(load)


def open_tensorboard(folder: Path) -> Any:
    """Return a `SummaryWriter` for `folder`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("TensorBoard is missing: run `pip install tensorboard`") from None
    return SummaryWriter(str(folder))


class StepLog:
    """Logs each training step, and warns when routing collapses. Only one rank keeps it.

    Args:
        path: the metrics file, or None for none.
        tensorboard: a `SummaryWriter`, or None.
        layers: the number of each MoE layer in a record, if a rank sees only some of them.
    """

    def __init__(
        self, path: Path | None, tensorboard: Any = None, layers: Sequence[int] = range(1, 2**16)
    ) -> None:
        self._files = path and (MetricsWriter(path), MetricsWriter(timing_file(path)))
        self._tensorboard, self._layers = tensorboard, layers
        self._loads: collections.deque[Any] = collections.deque(maxlen=WINDOW)
        self._collapsed: set[int] = set()
        self._steps = 0
        self.begin_step()

    def begin_step(self) -> None:
        """Start the clock for the next step."""
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the step's clock within this context, such as for validation."""
        start = time.perf_counter()
        yield
        self._began += time.perf_counter() - start

    def write_start(self, results: dict[str, float]) -> None:
        """Log the `results` of the model before any training, such as "valid_loss", as step 0."""
        if self._files:
            self._files[0].write({"step": 0} | results)
        if self._tensorboard:
            self._plot({"step": 0} | results)

    def write(self, record: dict[str, Any]) -> None:
        """Log a step.

        Args:
            record: "step" (from 1) and "loss", and any of the other fields in docs/recipes.md.
        """
        seconds = time.perf_counter() - self._began
        speed = {"tokens_per_second": record["tokens"] / seconds} if "tokens" in record else {}
        if self._files:  # times have their own file, so that equal runs have equal metrics
            self._files[0].write(record)
            self._files[1].write({"step": record["step"], "seconds": seconds} | speed)
        if self._tensorboard:
            self._plot(record | speed)
        self._loads.append(record.get("tokens_per_expert", ()))
        self._steps += 1
        if self._steps % WINDOW == 0:
            self._watch(record["step"])

    def _plot(self, record: dict[str, Any]) -> None:
        values = {key: value for key, value in record.items() if isinstance(value, int | float)}
        step = values.pop("step")
        for layer, load in zip(self._layers, record.get("tokens_per_expert", ()), strict=False):
            values[f"busiest_expert/layer_{layer}"] = busiest_share(load)
            values[f"starved_experts/layer_{layer}"] = starved_experts(load)
        for name, value in values.items():
            self._tensorboard.add_scalar(name if "/" in name else f"moe/{name}", value, step)
        self._tensorboard.flush()

    def _watch(self, step: int) -> None:
        for layer, loads in zip(self._layers, zip(*self._loads, strict=True), strict=False):
            load = [sum(counts) for counts in zip(*loads, strict=True)]
            if not has_collapsed(load):
                self._collapsed.discard(layer)
            elif layer not in self._collapsed:
                self._collapsed.add(layer)
                print(
                    f"moe-layers: routing has collapsed in MoE layer {layer}: in the {WINDOW} "
                    f"steps up to {step}, {starved_experts(load)} of {len(load)} experts got under "
                    "a tenth of their share. If it lasts, raise the balance loss, use the "
                    "balancing bias, or lower the learning rate",
                    file=sys.stderr,
                    flush=True,
                )
