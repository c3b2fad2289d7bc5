"""Check that implementations agree, then time them in interleaved rounds, which share the noise."""

import math
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layers.options import ConfigError
from moe_recipes.bench import timing
from moe_recipes.bench.timing import Step

OURS, BOUND = "moe-layers", "bound"
IN_GRAPH = " (graph)"  # ends the name of a contender that is replayed from a CUDA graph
Report = dict[str, Any]
Save = Callable[[Report], Any]
# A round repeats a short step for this long, so that one wake-up of a thread does not decide it.
_SHORTEST_ROUND = 0.02


class Contender(NamedTuple):
    """One implementation under test."""

    step: Step
    flops: float
    comparable: bool = True  # whether it computes what ours does
    capturable: bool = True  # False if it synchronizes with the host, which a CUDA graph forbids


def differentiating(
    function: Callable[..., Any], inputs: list[Tensor], grad: Tensor | None
) -> Step:
    """A step of forward and backward.

    Args:
        function: Takes nothing, and returns the output, or a tuple of it and scalar losses.
        inputs: The tensors whose gradients are wanted.
        grad: The output's gradient. With None, the step is a forward pass alone.

    Returns:
        A function that gives the output, and then each gradient that exists.
    """

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(grad is not None):
            output, *losses = found if isinstance(found := function(), tuple) else (found,)
        if grad is None:
            return [output]
        seeds = [grad, *map(torch.ones_like, losses)]
        gradients = torch.autograd.grad([output, *losses], inputs, seeds, allow_unused=True)
        return [output.detach(), *(one for one in gradients if one is not None)]

    return step


def _row_errors(found: Tensor, expected: Tensor, output: Tensor) -> Tensor:
    """Relative to the row, or to the usual row if that is larger."""
    found, expected = (rows.float().reshape(-1, expected.shape[-1]) for rows in (found, expected))
    sizes, of_output = expected.norm(dim=1), output.float().norm(dim=-1).mean()
    # A gradient that is zero in theory holds only rounding noise.
    usual = sizes.mean() if sizes.max() > 0.02 * of_output else of_output
    return ((found - expected).norm(dim=1) / sizes.clamp(min=usual)).nan_to_num(torch.inf)


def check_agreement(name: str, found: list[Tensor], expected: list[Tensor]) -> None:
    """Raise `ConfigError` unless `found` is near `expected`: the output, then the gradients.

    Ours must agree in every row of every result. A peer has other parameters, and may route in
    half precision and so send some tokens elsewhere: nine rows in ten of its output and of its
    input's gradient must agree, and all be finite. Of few rows in half precision, up to three may
    differ, since so many can by chance.
    """
    exact = expected[0].dtype == torch.float32
    if name.removesuffix(IN_GRAPH) == OURS:
        pairs, share, allowed = zip(found, expected, strict=True), 1.0, 1e-4 if exact else 0.04
    else:
        pairs, share, allowed = zip(found[:2], expected, strict=False), 0.9, 1e-4 if exact else 0.1
    for number, (one, other) in enumerate(pairs):
        errors = _row_errors(one, other, expected[0]).sort().values
        by_chance = 0 if exact or share == 1 else min(3, len(errors) // 4)
        agreeing = min(math.ceil(share * len(errors)), len(errors) - by_chance)
        error = errors[agreeing - 1] if one.isfinite().all() else math.inf
        if error > allowed:
            what = f"gradient {number}" if number else "its output"
            raise ConfigError(
                f"{name} is off by {error:.1e} in {what}, so timing it would mean nothing"
            )


class _Race:
    def __init__(
        self, heading: Report, expected: list[Tensor], device: torch.device, save: Save | None
    ) -> None:
        self.expected, self.device, self._save = expected, device, save
        self.contenders: dict[str, Contender] = {}
        self.repeats: dict[str, int] = {}
        self.report: Report = heading | {
            "torch": torch.__version__,
            "hardware": timing.hardware(device),
            "finished": False,
            "results": {},
            "left_out": {},
        }

    def enter(self, name: str, build: Callable[[], Contender]) -> None:
        """It gets a first figure at once, which survives a later contender's crash or hang."""
        print(f"checking {name}", file=sys.stderr, flush=True)
        try:
            found = (contender := build()).step()
            if contender.comparable:
                check_agreement(name, found, self.expected)
            del found
            peak = None if name.endswith(IN_GRAPH) else timing.peak_mib(contender.step, self.device)
            once = timing.seconds(contender.step, 1, self.device)
        except Exception as error:
            if name in (OURS, BOUND):
                raise
            kind = "" if isinstance(error, ModuleNotFoundError) else f"{type(error).__name__}: "
            self.report["left_out"][name] = kind + str(error).strip().partition("\n")[0][:160]
        else:
            self.contenders[name] = contender
            self.repeats[name] = min(int(_SHORTEST_ROUND / once) + 1, 200)
            self.report["results"][name] = {"peak_mib": peak}
            self._record(name, [once])
        self.save()

    def enter_graph(self, name: str) -> None:
        eager = self.contenders[name]
        self.enter(name + IN_GRAPH, lambda: eager._replace(step=timing.captured(eager.step)))

    def run_rounds(self, names: list[str], rounds: int) -> None:
        times: dict[str, list[float]] = {name: [] for name in names}
        for number in range(1, rounds + 1):
            print(f"round {number} of {rounds}", end="\r", file=sys.stderr, flush=True)
            for name, so_far in times.items():
                step = self.contenders[name].step
                so_far.append(timing.seconds(step, self.repeats[name], self.device))
                self._record(name, so_far)
            self.save()
        print(file=sys.stderr)

    def _record(self, name: str, seconds: list[float]) -> None:
        median = statistics.median(seconds)
        self.report["results"][name] |= {
            "ms": 1e3 * median,
            "range_ms": [1e3 * min(seconds), 1e3 * max(seconds)],
            "tflops": self.contenders[name].flops / median / 1e12,
        }

    def save(self) -> None:
        if self._save:
            self._save(self.report)


def race(
    builders: dict[str, Callable[[], Contender]],
    expected: list[Tensor],
    device: torch.device,
    rounds: int,
    *,
    heading: Report | None = None,
    cuda_graph: bool = False,
    save: Save | None = None,
) -> Report:
    """Check and time each contender.

    A peer that fails or disagrees is left out, and named. If ours does, the error is raised.

    Args:
        builders: Makes each contender, by name. `OURS` comes first.
        expected: The reference's output and gradients.
        device: Where the steps run.
        rounds: How often each contender is timed.
        heading: The report's first entries, such as "title".
        cuda_graph: Whether to time each capturable contender in a CUDA graph too.
        save: Gets the report whenever it has grown.

    Returns:
        `heading` with "results" (by name: "ms", "range_ms", "tflops", "peak_mib"), "left_out"
        (by name: why) and "finished", which is False in the reports that were saved on the way.
    """
    state = _Race(heading or {}, expected, device, save)
    for name, build in builders.items():
        state.enter(name, build)
    state.run_rounds(eager := [*state.contenders], rounds)
    if cuda_graph:  # last, because a failed capture can leave CUDA unusable
        for name in (name for name in eager if state.contenders[name].capturable):
            state.enter_graph(name)
        state.run_rounds([name for name in state.contenders if name not in eager], rounds)
    return state.report | {"finished": True}


def table(report: Report) -> str:
    """The report as text. A time in a CUDA graph is compared with ours in a graph."""
    results, left_out = report["results"], report["left_out"]
    width = max(map(len, [*results, *left_out])) + 2
    lines = [
        f"{report['title']}; torch {report['torch']}, {report['hardware']}",
        f"{'':<{width}}{'median ms':>10}{'range':>18}{'x ours':>8}{'TFLOP/s':>9}{'peak MiB':>10}",
    ]
    for name, one in results.items():
        spread = "-".join(f"{value:.4g}" for value in one["range_ms"])
        memory = "" if one["peak_mib"] is None else f"{one['peak_mib']:.0f}"
        ours = results.get(OURS + IN_GRAPH * name.endswith(IN_GRAPH))
        ratio = f"{one['ms'] / ours['ms']:.2f}" if ours else ""
        figures = f"{one['ms']:>10.4g}{spread:>18}{ratio:>8}{one['tflops']:>9.3g}{memory:>10}"
        lines.append(f"{name:<{width}}{figures}".rstrip())
    lines += [f"{name:<{width}}left out: {reason}" for name, reason in left_out.items()]
    return "\n".join([*lines, *report.get("notes", ())])
