"""The GPU check's time limits, and its verdicts on real processes."""

import functools
import json
import os
import signal
import sys
import time

import pytest

from gpu_suite import verdicts
from gpu_suite.runner import Stage, Step, run_stages
from gpu_suite.summary import failures


@pytest.fixture
def in_the_background():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, before)


def python(name, code, *more):
    return Step(name, [sys.executable, "-S", "-c", code], *more)


def run(*stages, seconds=60, save=lambda results: None):
    return run_stages(stages, seconds, os.environ, save)


def statuses(results):
    return [result["status"] for result in results.values()]


def test_it_goes_on_after_a_failure_or_a_hang_and_saves_after_each_step():
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)"
    unreadable = python("cut short", "print('{')", json.loads)
    start, saved = time.monotonic(), []
    results = run(
        Stage(2, [python("fails", "1 / 0"), python("hangs", deaf)]),
        Stage(30, [python("passes", "print('fine')", verdicts.last_line), unreadable]),
        save=lambda results: saved.append(statuses(results).count("not started")),
    )
    assert time.monotonic() - start < 20
    assert statuses(results) == ["failed", "out of time", "passed", "failed"]
    assert "ZeroDivisionError" in results["fails"]["output"]
    assert results["passes"]["note"] == "fine" and saved == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("first", "seconds", "status"),
    [
        (Stage(30, [python("late", "import time; time.sleep(99)")]), 1, "out of time"),
        (Stage(30, [python("no GPU", "1 / 0")], essential=True), 60, "failed"),
        (
            Stage(
                30, [python("stop", "import os, time; os.kill(os.getppid(), 15); time.sleep(99)")]
            ),
            60,
            "out of time",
        ),
    ],
)
def test_steps_that_never_start_are_no_pass(first, seconds, status):
    results = run(first, Stage(30, [python("next", "")]), seconds=seconds)
    assert statuses(results) == [status, "not started"]
    assert "next" in failures(results, rehearse=True)


def test_tests_that_run_out_of_time_or_are_all_skipped_are_no_pass(tmp_path, in_the_background):
    (tmp_path / "test_some.py").write_text(
        "import os, time, pytest\ndef test_wrong(): assert 'the cause' == ''\n"
        "def test_right(): pass\ndef test_absent(): pytest.skip()\n"
        "def test_slow(): os.kill(os.getppid(), 15); time.sleep(99)"
    )

    def tests(words, file="test_some.py"):
        report = tmp_path / f"{words}.xml"
        command = [sys.executable, "-m", "pytest", tmp_path / file, "-k", words]
        judge = functools.partial(verdicts.of_tests, report)
        return Step(words, [*command, f"--junitxml={report}"], judge)

    results = run(
        Stage(60, [tests("absent"), tests("right or absent"), tests("lost", "test_lost.py")]),
        Stage(60, [tests("wrong or slow")]),
    )
    assert [*failures(results, rehearse=False)] == ["absent", "lost", "wrong or slow"]
    assert [*failures(results, rehearse=True)] == ["lost", "wrong or slow"]
    assert results["right or absent"]["note"] == "1 passed, 1 skipped"
    late = results["wrong or slow"]
    assert late["status"] == "out of time" and late["note"] == "1 failed"
    assert late["problems"][0].startswith("test_wrong: AssertionError: assert 'the cause'")
