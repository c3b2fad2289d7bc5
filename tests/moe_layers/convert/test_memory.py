"""The benchmark of docs/converting.md, on a smaller checkpoint."""

import re
import sys

import pytest

from support.processes import ROOT, run


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_converting_and_resharding_hold_less_than_three_of_eight_layers():
    script = ROOT / "benchmarks/checkpoint_memory.py"
    output = run(sys.executable, script, "--layers", 8, "--width", 384).stdout
    peaks = [float(peak) for peak in re.findall(r"([\d.]+) layers", output)]
    assert len(peaks) == 8
    assert max(peaks) < 3, output
