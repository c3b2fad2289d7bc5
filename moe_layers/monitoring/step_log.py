"""What a host does with each step's record: files, TensorBoard, W&B, and a warning of collapse."""

import collections
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moe_layers.monitoring.metrics import MetricsWriter, replace_text, timing_file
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


def open_wandb(project: str, folder: Path, config: dict[str, Any] | None = None) -> Any:
    """Return a Weights & Biases run. The same `folder` again continues the same run.

    Args:
        project: its name, or ENTITY/PROJECT.
        folder: gets the subfolder `wandb`, and names the run.
        config: the settings to show with it.
    """
    try:
        import wandb
    except ImportError:
        raise ConfigError("Weights & Biases is missing: run `pip install wandb`") from None
    if not (identity := folder / "wandb" / "run-id").exists():
        identity.parent.mkdir(parents=True, exist_ok=True)
        replace_text(identity, uuid.uuid4().hex[:16])
    entity, _, project = project.rpartition("/")
    try:
        return wandb.init(
            entity=entity or None, project=project, dir=folder, config=config, resume="allow",
            id=os.environ.get("WANDB_RUN_ID") or identity.read_text().strip(),
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
        )  # fmt: skip
    except wandb.Error as error:
        raise ConfigError(
            f"Weights & Biases did not start ({error}): run `wandb login`, or set "
            "WANDB_MODE=offline and `wandb sync` later"
        ) from None


def describe_speed(speed: dict[str, float]) -> str:
    """Return what `StepLog.write` returned as text, such as `1,200 tokens/s | ...`."""
    parts = [f"{speed['tokens_per_second']:,.0f} tokens/s"] if speed else []
    if tflops := speed.get("tflops_per_device"):
        parts.append(f"{tflops:.3g} model TFLOP/s per device")
    return " | ".join(parts)


class StepLog:
    """Logs each training step, and warns when routing collapses. Only one rank keeps it.

    Args:
        path: the metrics file, or None for none.
        tensorboard: a `SummaryWriter`, or None.
        layers: the number of each MoE layer in a record, if a rank sees only some of them.
        wandb: a Weights & Biases run, or None.
        flops_per_token: the model's, forward and backward, if they are known.
        devices: the number of ranks that share each step.
    """

    def __init__(
        self,
        path: Path | None,
        tensorboard: Any = None,
        layers: Sequence[int] = range(1, 2**16),
        wandb: Any = None,
        flops_per_token: float | None = None,
        devices: int = 1,
    ) -> None:
        self._wandb, self._tflop_per_token = wandb, (flops_per_token or 0) / devices / 1e12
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

    def write_start(self, results: dict[str, Any]) -> None:
        """Log the `results` of the model before any training, such as "valid_loss", as step 0."""
        if self._files:
            self._files[0].write({"step": 0} | results)
        self._plot({"step": 0} | results)

    def write(self, record: dict[str, Any]) -> dict[str, float]:
        """Log a step.

        Args:
            record: "step" (from 1) and "loss", and any of the other fields in docs/recipes.md.

        Returns:
            Its "tokens_per_second" and "tflops_per_device", as far as they are known.
        """
        seconds = time.perf_counter() - self._began
        speed = {"tokens_per_second": record["tokens"] / seconds} if "tokens" in record else {}
        if speed and self._tflop_per_token:
            speed["tflops_per_device"] = speed["tokens_per_second"] * self._tflop_per_token
        if self._files:  # times have their own file, so that equal runs have equal metrics
            self._files[0].write(record)
            self._files[1].write({"step": record["step"], "seconds": seconds} | speed)
        self._plot(record | speed)
        self._loads.append(record.get("tokens_per_expert", ()))
        self._steps += 1
        if self._steps % WINDOW == 0:
            self._watch(record["step"])
        return speed

    def _plot(self, record: dict[str, Any]) -> None:
        if not (self._tensorboard or self._wandb):
            return
        values = {key: value for key, value in record.items() if isinstance(value, int | float)}
        step = values.pop("step")
        for layer, load in zip(self._layers, record.get("tokens_per_expert", ()), strict=False):
            values[f"busiest_expert/layer_{layer}"] = busiest_share(load)
            values[f"starved_experts/layer_{layer}"] = starved_experts(load)
        for corpus, loss in record.get("valid_losses", {}).items():
            values[f"valid_loss/{corpus}"] = loss
        values = {name if "/" in name else f"moe/{name}": value for name, value in values.items()}
        if self._tensorboard:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        if self._wandb:  # with a step it is not committed, so the host may add its own figures
            self._wandb.log(values, step=step)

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
