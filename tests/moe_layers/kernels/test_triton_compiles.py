"""What can be known of the Triton kernels without a GPU, by compiling them for one.

They are launched on meta tensors, so a launch that read a count back to the host would fail too.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.processes import run

# Shared memory per block.
SHARED_LIMIT = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}
EVERY_TILE = ["all"] if os.environ.get("EVERY_TILE") else []  # `make test-kernels`

pytestmark = pytest.mark.parametrize("architecture", SHARED_LIMIT)


@pytest.fixture(scope="module")
def compiled():
    def reports(architecture):
        script = Path(__file__).with_name("compile_kernels.py")
        output = run(sys.executable, script, architecture, *EVERY_TILE, timeout=1500).stdout
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SHARED_LIMIT, pool.map(reports, SHARED_LIMIT), strict=True))


def defaults(reports):
    return [report for report in reports if report["default"]]


def test_every_kernel_compiles_fits_and_uses_no_atomics(compiled, architecture):
    kernels = {
        "project_in",
        "project_out",
        "combine",
        "pull_back",
        "sum_outer_products",
        "sum_rows",
    }
    assert {report["kernel"] for report in compiled[architecture]["fp16"]} == kernels
    for reports in compiled[architecture].values():
        for report in reports:
            assert report["shared"] <= SHARED_LIMIT[architecture], report
            assert "atom." not in report["instructions"], report


def test_no_default_spills_a_register(compiled, architecture):
    for case, reports in compiled[architecture].items():
        assert [report for report in defaults(reports) if report["spilled"]] == [], case


def test_half_products_use_tensor_cores_and_pipelined_loads(compiled, architecture):
    reports = compiled[architecture]["bf16"] + compiled[architecture]["fp16"]
    products = [report for report in reports if report["has_product"]]
    assert len(defaults(products)) == 12
    for report in products:
        assert {TENSOR_CORES[architecture], "cp.async"} <= set(report["instructions"]), report


def test_tf32_follows_torchs_setting(compiled, architecture):
    for case, allowed in (("fp32", False), ("tf32", True)):
        products = [report for report in compiled[architecture][case] if report["has_product"]]
        assert {"tf32" in report["instructions"] for report in products} == {allowed}


def test_row_offsets_are_64_bit(compiled, architecture):
    """No vector of 32-bit indices is multiplied by the width of a row."""
    for report in compiled[architecture]["bf16"]:
        assert not {4096, 768, 2 * 768} & set(report["narrow_products"]), report


def test_the_attention_uses_tensor_cores_and_pipelined_loads(compiled, architecture):
    for case in ("attention bf16", "attention fp16"):
        reports = compiled[architecture][case]
        assert [report["kernel"] for report in defaults(reports)] == [
            "attend",
            *["attend_backward"] * 2,
        ]
        for report in reports:
            assert {TENSOR_CORES[architecture], "cp.async"} <= {*report["instructions"]}, report
