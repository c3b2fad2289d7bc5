"""Judge a step by what it left behind. An exit status of 0 alone proves too little."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

from gpu_suite.runner import Verdict

FALLBACK = "back end, because"  # in the warning that `auto` could not use a kernel


def last_line(output: str) -> Verdict:
    """For a step whose last line says all."""
    return Verdict(output.strip().rpartition("\n")[2])


def of_tests(report: Path, output: str) -> Verdict:
    """By pytest's JUnit `report`. If no test passed or failed, the step counts as skipped."""
    if not report.exists():
        return Verdict()
    # A test that was interrupted has no name.
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    failures = [(case, one) for case in cases for one in case if one.tag in ("failure", "error")]
    skipped = sum(case.find("skipped") is not None for case in cases)
    failed = len({case for case, _ in failures})
    counts = {"passed": len(cases) - failed - skipped, "failed": failed, "skipped": skipped}
    problems = [f"{case.get('name')}: {_cause(failure)}" for case, failure in failures]
    note = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return Verdict(note, problems, counts, nothing_ran=skipped == len(cases))


def _cause(failure: ElementTree.Element) -> str:
    """The exception. Where collecting failed, the message does not name it."""
    lines = [line[1:].strip() for line in (failure.text or "").splitlines() if line[:2] == "E "]
    return " ".join(lines) or failure.get("message", "")


def of_training(run: Path, output: str) -> Verdict:
    """By the metrics in the folder `run`: only Triton's kernels ran, and the loss fell."""
    metrics = run / "metrics.jsonl"
    lines = metrics.read_text().splitlines() if metrics.exists() else []
    if not (records := [json.loads(line) for line in lines]):
        return Verdict(problems=["it trained no step"])
    losses = [record["loss"] for record in records]
    problems = [line.strip() for line in output.splitlines() if FALLBACK in line]
    if (backends := {record.get("backend") for record in records}) != {"triton"}:
        problems.append(f"the back end was {' and '.join(map(str, backends))}, not triton")
    # By a tenth, which the noise between batches does not reach.
    if not all(map(math.isfinite, losses)) or not losses[-1] < 0.9 * losses[0]:
        problems.append("the loss did not fall")
    note = f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps"
    return Verdict(note, problems, {"losses": losses})


def of_benchmark(folder: Path, tuned: bool, output: str) -> Verdict:
    """By `figures.json` and the tuner's records in `folder`: no peer or candidate dropped out."""
    file, records = folder / "figures.json", sorted(folder.glob("tiles-*/*.json"))
    figures = json.loads(file.read_text()) if file.exists() else {}
    figures["tuning"] = {record.stem: json.loads(record.read_text()) for record in records}
    problems = [f"{name} dropped out: {why}" for name, why in figures.get("left_out", {}).items()]
    problems += [
        f"{problem}: the tuner rejected {candidate}: {why}"
        for problem, record in figures["tuning"].items()
        for candidate, why in record["rejected"]
    ]
    if tuned and file.exists() and not records:
        problems.append("nothing was tuned")
    return Verdict(problems=problems, figures=figures)
