"""The tables and the failures, short enough to survive where only the end of a log is kept."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_suite.plan import FORWARD, LONG, MACHINE, TESTS, TOP_K, TRAINING, TUNED
from gpu_suite.runner import NOT_STARTED, PASSED, SKIPPED, Result

MOST_CHARACTERS = 9_800
_FOR_FAILURES = 3_500  # at least
OURS, PEER, IN_GRAPH = "moe-layers", "transformers grouped_mm", " (graph)"
TARGET_TFLOPS, TARGET_SPEEDUP = {TRAINING: 500.0, FORWARD: 480.0}, 1.3
Results = Mapping[str, Result]


def failures(results: Results, rehearse: bool) -> dict[str, Result]:
    """The steps that did not pass. In a rehearsal alone, a file may have no test for a CPU."""
    return {
        name: result
        for name, result in results.items()
        if result["status"] != PASSED and not (rehearse and result["status"] == SKIPPED)
    }


def summary(results: Results, rehearse: bool) -> str:
    """The results as text of at most `MOST_CHARACTERS`, whose last line is the verdict."""
    failed = failures(results, rehearse)
    verdict = f"FAILED: {len(failed)} of {len(results)} steps" if failed else "PASSED"
    verdict += " (a rehearsal, which says nothing about a GPU)" * rehearse
    machine = results.get(MACHINE, {}).get("note", "")[:300]
    parts = [[machine], _targets(results), _benchmarks(results), _steps(results), _tuning(results)]
    tables = "\n\n".join(filter(None, map("\n".join, parts)))
    room = MOST_CHARACTERS - len(verdict) - 20
    tables = _cut(tables, room - _FOR_FAILURES * bool(failed))
    return "\n\n".join(filter(None, [tables, _causes(failed, room - len(tables)), verdict]))


def _figures(result: Result | None, key: str) -> dict[str, Any]:
    found: dict[str, Any] = ((result or {}).get("figures") or {}).get(key, {})
    return found


def _targets(results: Results) -> Iterator[str]:
    def reached(name: str, target: float, peer: str | None) -> str:
        timed = _figures(results.get(name), "results")
        if OURS not in timed or (peer and peer not in timed):
            return "no figure"
        value = timed[peer]["ms"] / timed[OURS]["ms"] if peer else timed[OURS]["tflops"]
        return f"{value:.{3 if peer else 1}f} {'met' if value >= target else 'missed'}"

    rows: list[tuple[str, str, float, str | None]] = [
        *((f"{name}, TFLOP/s", name, value, None) for name, value in TARGET_TFLOPS.items()),
        *((f"{name}, x transformers", name, TARGET_SPEEDUP, PEER) for name in TARGET_TFLOPS),
        (f"{LONG}, x FlexAttention", LONG, 1, "FlexAttention"),
        (f"{TOP_K}, x dense", TOP_K, 4, "dense"),
    ]
    yield f"{'Targets for an H100':<42}{'target':>6}{'untuned':>15}{'tuned':>15}"
    for label, name, target, peer in rows:
        untuned, tuned = (reached(name + ending, target, peer) for ending in ("", TUNED))
        yield f"{label:<42}{target:>6g}{untuned:>15}{tuned:>15}"


def _benchmarks(results: Results) -> Iterator[str]:
    timings = {name: _figures(result, "results") for name, result in results.items()}
    if any(timings.values()):
        yield f"{'Benchmarks':<32}{'ms':>8}{'TFLOP/s':>8}{'MiB':>6}  the others' time / ours"
    for name, timed in timings.items():
        for ending in (ending for ending in ("", IN_GRAPH) if OURS + ending in timed):
            ours = timed[OURS + ending]
            others = [
                f"{other.removesuffix(ending)} {one['ms'] / ours['ms']:.3g}"
                for other, one in timed.items()
                if one is not ours and other.endswith(IN_GRAPH) == bool(ending)
            ]
            others += ["unfinished"] * (not results[name]["figures"]["finished"])
            memory = "" if ours["peak_mib"] is None else f"{ours['peak_mib']:.0f}"
            figures = f"{ours['ms']:>8.4g} {ours['tflops']:>7.3g} {memory:>5}"
            yield f"{name + ending:<32}{figures}  {', '.join(others)}"


def _steps(results: Results) -> Iterator[str]:
    """The test files that passed share one line."""
    tests = [one for name, one in results.items() if name.startswith(TESTS)]
    passed = [one for one in tests if one["status"] == PASSED]
    yield "Steps"
    for name, result in results.items():
        if result["status"] != NOT_STARTED and not any(result is one for one in passed):
            note = "" if name == MACHINE or result["exit_status"] else result["note"][:120]
            yield f"{name}: {result['status']}, {result['seconds']:.0f} s" + f"; {note}" * bool(
                note
            )
    if passed:
        counts = (sum(one["figures"][key] for one in passed) for key in ("passed", "skipped"))
        longest = max(one["seconds"] for one in passed)
        note = "{} tests passed, {} skipped".format(*counts)
        yield f"{TESTS}{len(passed)} of {len(tests)} processes passed, {longest:.0f} s; {note}"


def _tuning(results: Results) -> Iterator[str]:
    for name, result in results.items():
        if records := _figures(result, "tuning"):
            yield f"{name}: each candidate's ms, the default first -> the winner"
        for problem, record in records.items():
            times = " ".join(f"{ms:.3g}" for _, ms in record["ms"])
            winner = ",".join(map(str, record["fastest"]))
            yield f"  {problem.replace('-torch.bfloat16', '')}: {times} -> {winner}"


def _causes(failed: Results, room: int) -> str:
    """Steps with the same cause are named together, and the causes share the room evenly."""
    names_by_cause: dict[str, list[str]] = {}
    for name, result in failed.items():
        names_by_cause.setdefault(_cause(name, result), []).append(name)
    entries = [
        f"- {textwrap.shorten('; '.join(names), 200)}: {cause}"
        for cause, names in names_by_cause.items()
    ]
    room -= len("Failures")
    for left, at in enumerate(sorted(range(len(entries)), key=lambda at: len(entries[at]))):
        entries[at] = _cut(entries[at], room // (len(entries) - left) - 1)
        room -= len(entries[at]) + 1
    return "\n".join(["Failures", *entries]) if entries else ""


def _cause(name: str, result: Result) -> str:
    lines = [_cut(problem, 400) for problem in result.get("problems", ())]
    # Where tests failed, the problems say more than the end of the output does.
    if result.get("exit_status", 0) != 0 and not (name.startswith(TESTS) and lines):
        lines.append(result["output"].strip()[-1500:])
    return "\n    ".join([result["status"], *lines])


def _cut(text: str, most: int) -> str:
    """It keeps both ends: a traceback's last line matters most."""
    if len(text) <= most:
        return text
    head = (most - 5) // 2
    return f"{text[:head]} ... {text[len(text) - (most - 5 - head) :]}"
