"""The logic of the one command for a GPU."""

import json
import signal
import sys
import time

import pytest

from moe_recipes import cli
from tools import gpu_check
from tools.gpu_check import Stage, Step


@pytest.fixture
def in_the_background():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, before)


def python(name, code, **options):
    return Step(name, [sys.executable, "-c", code], **options)


def test_it_goes_on_after_a_failure_or_a_hang_and_keeps_its_time(tmp_path):
    figures = "import sys; open(sys.argv[2], 'w').write('{\"ms\": 3}')"
    stages = [
        Stage(0.4, [python("fails", "1 / 0"), python("hangs", "import time; time.sleep(99)")]),
        Stage(
            1, [python("measures", figures, wants_json=True), python("lacks", "", needs=["nil"])]
        ),
    ]
    start = time.monotonic()
    assert not gpu_check.check(lambda _: stages, tmp_path / "results.json", seconds=6)
    assert time.monotonic() - start < 9
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert [step["status"] for step in steps.values()] == [
        "failed",
        "out of time",
        "passed",
        "skipped",
    ]
    assert "ZeroDivisionError" in steps["fails"]["output"]
    assert steps["measures"]["figures"] == {"ms": 3}


def test_a_bare_checkout_finds_its_hosts_and_cures_fairseq(tmp_path):
    code = (
        "import site, sys; site.sethelper(); sys.path.append(sys.argv[1])\n"
        "import sitecustomize, fairseq\n"
        "from moe_recipes.hosts import find_host; find_host('fairseq')"
    )
    # -S leaves out the .pth files, and with them this project's installation.
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    step = Step("bare", [sys.executable, "-S", "-c", code, packages])
    assert gpu_check.check(lambda _: [Stage(1, [step])], tmp_path / "results.json")


def test_the_real_stages_are_valid_commands_within_8_minutes(tmp_path):
    stages = gpu_check.stages(tmp_path)
    assert [stage.ends_by for stage in stages] == sorted(stage.ends_by for stage in stages)
    assert stages[-1].ends_by * gpu_check.SECONDS < 480
    steps = [step for stage in stages for step in stage.steps]
    ours = [step.command[3:] for step in steps if step.command[:3] == gpu_check.COMMAND]
    assert [cli._parser().parse_args(words).command for words in ours] == 2 * ["train"] + 4 * [
        "bench"
    ]
    assert any("test_experts_exact" in step.name for step in steps)


def test_tests_that_run_out_of_time_or_are_all_skipped_say_so(tmp_path, in_the_background):
    (tmp_path / "test_slow.py").write_text(
        "import time, pytest\ndef test_wrong(): assert 'the cause' == ''\n"
        "def test_slow(): time.sleep(99)\ndef test_absent(): pytest.skip()"
    )
    tests = [sys.executable, "-m", "pytest", "-q", "--rootdir", tmp_path, tmp_path / "test_slow.py"]
    stages = [Stage(1, [Step("slow", tests), Step("absent", [*tests, "-k", "absent"])])]
    gpu_check.check(lambda _: stages, tmp_path / "results.json", seconds=6)
    slow, absent = json.loads((tmp_path / "results.json").read_text())["steps"].values()
    assert (slow["status"], absent["status"]) == ("out of time", "skipped")
    assert "AssertionError: assert 'the cause'" in slow["output"]
