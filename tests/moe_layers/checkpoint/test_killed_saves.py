"""A save is killed at 20 moments, and once finds the disk full."""

import json
import sys
from itertools import pairwise

import pytest

from support.processes import ROOT, run


@pytest.mark.parametrize(
    "kind", ["pytorch", "fairseq", pytest.param("megatron", marks=pytest.mark.megatron)]
)
@pytest.mark.slow
def test_the_latest_whole_checkpoint_resumes_every_time(kind, tmp_path):
    environment = {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    script = ROOT / "tests/support/killed_saves.py"
    output = run(sys.executable, script, kind, tmp_path, env=environment).stdout
    result = json.loads(output.splitlines()[-1])
    assert len(result["moments"]) == 20
    assert sum(result["finished"]) <= 3, "a save makes a few calls more or fewer each time"
    advances = [after - before for before, after in pairwise(result["steps"])]
    assert set(advances[:20]) == {0, 1}, "some died before their checkpoint counted, some after"
    assert (result["finished"][20], advances[20]) == (False, 0)
    resumed, uninterrupted = result["losses"]
    assert resumed == uninterrupted
