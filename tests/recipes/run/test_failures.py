import pytest

from moe_recipes.run.failures import first_failure

RECORD = "2026-01-01 10:00:00 | WARNING | trainer | crash.pt is not written"
TRACEBACK = ["Traceback (most recent call last):", '  File "a.py"', "ValueError: cause", "remedy"]
REPORT = ["  rank      : 1 (local_rank: 1)", "  exitcode  : 1 (pid: 7)"]


@pytest.mark.parametrize(
    ("mark", "output"), [("[rank1]: ", RECORD), ("[rank1]: ", "building GPT"), ("", RECORD)]
)
def test_the_error_comes_last_wherever_torchrun_puts_other_output(mark, output):
    for place in range(len(TRACEBACK) + 1):
        lines = [mark + line for line in TRACEBACK]
        lines.insert(place, output)
        log = [f"[default1]:{line}" for line in lines]
        assert first_failure([*log, *REPORT]) == ("rank 1", [output, *TRACEBACK])
