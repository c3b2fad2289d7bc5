"""The autotuner's choice among candidates whose speed and faults the test decides."""

import json
from typing import NamedTuple

import pytest
import torch

from moe_layers.kernels.triton_backend import tuning


class Candidate(NamedTuple):
    ms: int
    fault: str = ""
    persistent: bool = False


@pytest.fixture(autouse=True)
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "milliseconds", lambda run: run.args[0].ms)
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path))
    monkeypatch.setenv(tuning.SWITCH, "1")
    tuning._remembered.cache_clear()
    yield
    tuning._remembered.cache_clear()


class Kernel:
    """Doubles all rows but the last into one buffer, as a launch with skipped rows does."""

    def __init__(self):
        self.x = torch.randn(4000, 16, dtype=torch.bfloat16)
        self.out = torch.full_like(self.x, 7)

    def __call__(self, candidate):
        self.last = candidate
        if candidate.fault == "compile":
            raise RuntimeError("out of shared memory")
        if candidate.fault == "new buffer":
            return None, (2 * self.x.float() * (1 + 2**-8)).bfloat16()
        if candidate.fault != "writes nothing":
            self.out[:-1] = 2 * self.x[:-1]
        if candidate.fault == "one row":
            self.out[5] *= 1.2
        return None, self.out[:9] if candidate.fault == "shape" else self.out


def records(folder):
    return [json.loads(file.read_text()) for file in folder.glob("tiles-*/*.json")]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("compile", "out of shared memory"),
        ("one row", "1 of 4000 rows differ"),
        ("writes nothing", "3999 of 4000 rows differ"),
        ("shape", r"it gives torch.Size\(\[9, 16"),
    ],
)
def test_a_faulty_candidate_is_reported_and_never_wins(tmp_path, fault, reason):
    kernel, candidates = Kernel(), [Candidate(9), Candidate(1, fault), Candidate(5, "", True)]
    with pytest.warns(RuntimeWarning, match=f"tuning double rejected .*{fault}.*{reason}"):
        _, out = tuning.run_tuned(("double", 16), candidates, kernel)
    assert kernel.last == candidates[2]
    assert torch.equal(out[:-1], 2 * kernel.x[:-1]) and (out[-1] == 7).all()
    (record,) = records(tmp_path)
    assert [candidate for candidate, _ in record["rejected"]] == [[1, fault, False]]


@torch.library.custom_op("tests::tuned_double", mutates_args=())
def tuned_double(x: torch.Tensor) -> torch.Tensor:
    def run(candidate):
        scratch = x.new_empty(x.shape)
        if candidate.fault:
            return 2 * x + 0 * scratch.clamp(-1, 1)  # right for any number that is found there
        return scratch.copy_(2 * x)

    return tuning.run_tuned(("double",), [Candidate(9), Candidate(1, "reads scratch")], run)


def test_a_candidate_that_reads_what_nothing_wrote_is_found_inside_a_custom_op():
    with pytest.warns(RuntimeWarning, match="3 of 3 rows differ"):
        assert (tuned_double(torch.ones(3, 4)) == 2).all()


def test_the_sixth_may_win_with_its_own_buffer_and_rounding(monkeypatch):
    kernel, candidates = Kernel(), [*map(Candidate, range(9, 4, -1)), Candidate(1, "new buffer")]
    assert tuning.choose(("double",), candidates, kernel) == candidates[5]
    monkeypatch.delenv(tuning.SWITCH)
    tuning._remembered.cache_clear()  # as in a new process
    assert tuning.choose(("double",), candidates, run=None) == candidates[5]
    assert tuning.choose(("another",), candidates, run=None) == candidates[0]


def test_a_result_that_cannot_be_compared_does_not_win():
    with pytest.warns(RuntimeWarning, match="no tensor to compare"):
        assert tuning.choose(("blind",), [Candidate(9), Candidate(1)], lambda _: None).ms == 9


def test_a_step_that_overflowed_decides_nothing(tmp_path):
    kernel, candidates = Kernel(), [Candidate(9), Candidate(1, "one row")]
    kernel.x.fill_(torch.inf)
    assert tuning.choose(("double",), candidates, kernel) == candidates[0]
    assert not records(tmp_path)
