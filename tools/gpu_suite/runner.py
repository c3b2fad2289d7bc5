"""Run stages of commands within their time limits, and go on after a failure."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpu_suite.environment import ROOT

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
OUT_OF_TIME, NOT_STARTED = "out of time", "not started"
GRACE_SECONDS = 4
_NO_TESTS = 5  # pytest's exit status
# "status" and, once it has started, "seconds", "output" and the fields of its `Verdict`.
Result = dict[str, Any]


class Verdict(NamedTuple):
    """What a step's output and files say."""

    note: str = ""  # a few words for the table of steps
    problems: Sequence[str] = ()  # any of them fails the step, whatever its exit status
    figures: Any = None
    nothing_ran: bool = False


class Step(NamedTuple):
    """One command."""

    name: str
    command: Sequence[str | Path]
    judge: Callable[[str], Verdict] = lambda output: Verdict()  # gets the output, however it ended
    variables: Mapping[str, str] = {}


class Stage(NamedTuple):
    """Steps that run side by side."""

    seconds: float
    steps: Sequence[Step]
    essential: bool = False  # whether a failure ends the check


class _Process:
    def __init__(self, step: Step, variables: Mapping[str, str], stack: contextlib.ExitStack):
        self.step, self._start = step, time.monotonic()
        self._output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self.popen = subprocess.Popen(
            step.command, cwd=ROOT, env={**variables, **step.variables}, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output,
        )  # fmt: skip

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def finish(self, late: bool) -> Result:
        self.send(signal.SIGKILL)  # also whatever it left running
        seconds = round(time.monotonic() - self._start, 1)
        self._output.seek(0)
        output = self._output.read()
        try:
            verdict = self.step.judge(output)
        except Exception as error:  # a file was cut short: the other steps' results still count
            verdict = Verdict(problems=[f"its results cannot be read: {error!r}"])
        if late:
            status = OUT_OF_TIME
        elif verdict.nothing_ran and self.popen.returncode in (0, _NO_TESTS):
            status = SKIPPED
        else:
            status = FAILED if self.popen.returncode or verdict.problems else PASSED
        ending = {"status": status, "seconds": seconds, "exit_status": self.popen.poll()}
        return ending | verdict._asdict() | {"output": output[-20_000:]}


def _run_stage(
    steps: Sequence[Step], deadline: float, variables: Mapping[str, str], stopped: list[int]
) -> Iterator[tuple[str, Result]]:
    waiting, running = [*steps], list[_Process]()
    with contextlib.ExitStack() as stack:
        while (waiting or running) and time.monotonic() < deadline and not stopped:
            while waiting and len(running) < 2 * (os.cpu_count() or 1):
                running.append(_Process(waiting.pop(0), variables, stack))
            time.sleep(0.1)
            for process in [one for one in running if one.popen.poll() is not None]:
                running.remove(process)
                yield process.step.name, process.finish(late=False)
        for process in running:
            process.send(signal.SIGINT)  # pytest then reports the tests so far
        last_call = time.monotonic() + GRACE_SECONDS
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(last_call - time.monotonic(), 0))
            yield process.step.name, process.finish(late=True)


def run_stages(
    stages: Sequence[Stage],
    seconds: float,
    variables: Mapping[str, str],
    save: Callable[[dict[str, Result]], Any],
) -> dict[str, Result]:
    """Run the stages in order. SIGINT and SIGTERM end the check as if its time were over.

    Args:
        stages: Each ends after its own limit, and leaves the rest of its time to the next.
        seconds: The limit of all together.
        variables: The steps' environment.
        save: Gets the results whenever a step has ended.

    Returns:
        Each step's result by its name, in the order of `stages`.
    """
    results = {step.name: {"status": NOT_STARTED} for stage in stages for step in stage.steps}
    end, stopped = time.monotonic() + seconds, list[int]()
    with contextlib.ExitStack() as stack:
        # A handler also keeps the steps from inheriting a background job's deafness to SIGINT.
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda number, _: stopped.append(number))
            stack.callback(signal.signal, number, before)
        for stage in stages:
            deadline = min(time.monotonic() + stage.seconds, end)
            for name, result in _run_stage(stage.steps, deadline, variables, stopped):
                results[name] = result
                print(f"{name}: {result['status']}", flush=True)
                save(results)
            if stage.essential and any(
                results[one.name]["status"] != PASSED for one in stage.steps
            ):
                break
    return results
