"""What can be known of the Triton kernels without a GPU, by compiling them for one.

They are launched on meta tensors, so a launch that read a count back to the host would fail too.
"""

import functools
import json
import os
import sys
from pathlib import Path

import pytest

from support.oldest import OLDEST_TRITON, oldest_triton
from support.processes import run
from support.triton_targets import SHARED_KIB_PER_SM, spills_in_loops

TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}
EVERY_TILE = ["all"] if os.environ.get("EVERY_TILE") else []  # `make test-kernels`
# Each takes a minute. sm_86 has the instructions of sm_80, and the least shared memory.
TARGETS = [(card, "installed") for card in (TENSOR_CORES if EVERY_TILE else [86, 90])]
TARGETS += [(card, OLDEST_TRITON) for card in (TENSOR_CORES if EVERY_TILE else [90])]

# Cold, because the fork server has imported its own Triton.
pytestmark = [pytest.mark.slow, pytest.mark.cold]
on_every_card = pytest.mark.parametrize(("architecture", "triton"), TARGETS)
on_hopper = pytest.mark.parametrize(
    ("architecture", "triton"), [target for target in TARGETS if target[0] == 90]
)


@functools.cache
def compile_for(architecture, triton):
    script = Path(__file__).with_name("compile_kernels.py")
    python = oldest_triton() if triton == OLDEST_TRITON else [sys.executable]
    output = run(*python, script, architecture, *EVERY_TILE, timeout=2500).stdout
    found = json.loads(output.splitlines()[-1])
    assert triton in ("installed", found.pop("triton"))
    return found


@pytest.fixture
def compiled(architecture, triton):
    """Each case's reports on its launches."""
    return {name: case["kernels"] for name, case in compile_for(architecture, triton).items()}


def defaults(reports):
    return [report for report in reports if report["default"]]


def matmuls(reports):
    return [report for report in reports if report["has_product"]]


def experts_matmuls(compiled):
    """But for rows that are not aligned, which no asynchronous copy can load."""
    others = ("odd", *(name for name in compiled if name.startswith("attention")))
    return [one for name in compiled if name not in others for one in matmuls(compiled[name])]


@on_every_card
def test_every_kernel_compiles_fits_and_uses_no_atomics(compiled, architecture):
    kernels = """choose choose_backward balance count_choices place_choices project_in project_out
        combine activation_gradient score_gradient weight_gradient bias_gradient"""
    assert {report["kernel"] for report in defaults(compiled["fp16"])} == {*kernels.split()}
    for reports in compiled.values():
        for report in reports:
            assert report["shared"] <= (SHARED_KIB_PER_SM[architecture] - 1) * 1024, report
            assert "atom." not in report["instructions"], report


@on_every_card
def test_every_matmul_keeps_three_operand_buffers_in_flight(compiled):
    assert [report for report in experts_matmuls(compiled) if report["buffers"] < 3] == []


@on_every_card
def test_no_default_spills_inside_its_loop_and_only_a_matmuls_epilogue_spills_at_all(compiled):
    for case, reports in compiled.items():
        for report in defaults(reports):
            assert not report["spills_in_loop"], (case, report)
            may_spill = report["has_product"] and report["blocks_per_sm"] >= 2
            assert may_spill or not report["spilled"], (case, report)


def test_a_spill_is_told_from_one_inside_a_loop():
    for loop in (".L_x_1:\nFFMA\n{}\n@P0 BRA `(.L_x_1)", "HGMMA.64\n{}\nHGMMA.64"):
        assembly = f"STL R1\n{loop}\nLDL R1\nEXIT\n"
        assert [spills_in_loops(assembly.format(line)) for line in ("NOP", "LDL.64 R2")] == [0, 1]


@on_every_card
def test_no_default_leaves_the_tensor_cores_idle_by_design(compiled):
    for report in defaults(experts_matmuls(compiled) + matmuls(compiled["odd"])):
        assert report["blocks_per_sm"] >= 2 or report["tile"] == [128, 256], report


@on_every_card
def test_half_matmuls_use_tensor_cores_and_pipelined_loads(compiled, architecture):
    products = matmuls(compiled["bf16"] + compiled["fp16"])
    assert len(defaults(products)) == 12
    for report in products:
        assert {TENSOR_CORES[architecture], "cp.async"} <= set(report["instructions"]), report


@on_every_card
def test_the_persistent_candidates_load_by_tma(compiled, architecture):
    found = [one for one in compiled["candidates"] if one["kernel"] == "project_out_persistent"]
    assert len(found) == (4 if architecture >= 90 else 0)
    for report in found:
        assert {TENSOR_CORES[architecture], "cp.async.bulk"} <= {*report["instructions"]}, report


@on_hopper
@pytest.mark.parametrize("case", ["bf16", "deepseek"])
def test_a_step_is_few_operations_and_torch_moves_little(architecture, triton, case):
    step = compile_for(architecture, triton)[case]
    names = [report["kernel"] for report in step["kernels"]]
    assert len(names) + len(step["operations"]) <= 32, (names, step["operations"])
    assert sum(moved for _, _, moved in step["operations"]) <= 1.3e9
    assert [names.count(one) for one in ("choose", "count_choices", "place_choices")] == [1, 1, 1]
    assert not [name for name, _, _ in step["operations"] if "sort" in name or "topk" in name]


@on_hopper
@pytest.mark.parametrize(("case", "half"), [("bf16", "torch.bfloat16"), ("fp16", "torch.float16")])
def test_the_routers_matmuls_take_half_inputs_and_sum_in_fp32(architecture, triton, case, half):
    operations = compile_for(architecture, triton)[case]["operations"]
    products = [dtypes for name, dtypes, _ in operations if name.startswith("aten.mm.")]
    assert products[0] == products[-1] == [half, half, "torch.float32"]
    assert all(dtypes[:2] == [half, half] for dtypes in products)


@on_hopper
def test_the_self_check_runs_the_binaries_that_will_train_and_decode(compiled):
    def binaries(*cases):
        return {
            (one["kernel"], one["binary"]) for case in cases for one in defaults(compiled[case])
        }

    assert binaries("bf16", "decoding", "accumulating") <= binaries("self-check")
    assert binaries("deepseek") <= binaries("self-check deepseek")


@on_hopper
def test_the_exchanges_kernels_compile_with_64_bit_offsets(compiled):
    assert [report["kernel"] for report in compiled["exchange"]] == ["spread", "combine"] * 2
    assert not any(2048 in report["narrow_products"] for report in compiled["exchange"])


@on_every_card
def test_tf32_follows_torchs_setting(compiled):
    for case, allowed in (("fp32", False), ("tf32", True)):
        assert {"tf32" in report["instructions"] for report in matmuls(compiled[case])} == {allowed}


@on_every_card
def test_row_offsets_are_64_bit(compiled):
    """No vector of 32-bit indices is multiplied by the width of a row."""
    for report in compiled["bf16"]:
        assert not {2048, 768, 2 * 768} & set(report["narrow_products"]), report


@on_every_card
def test_the_attention_uses_tensor_cores_and_pipelined_loads(compiled, architecture):
    kernels = {
        "attention bf16": "attend row_dots attend_backward attend_backward",
        "attention selected": "attend_selected merge row_dots attend_selected_backward merge "
        "add_key_sums add_key_sums",
    }
    if architecture == 90:  # even the default block of 16 has `wgmma`
        kernels |= dict.fromkeys(["attention small", "attention window"], kernels["attention bf16"])
    for case, names in kernels.items():
        assert [report["kernel"] for report in defaults(compiled[case])] == names.split()
        for report in matmuls(compiled[case]):
            assert {TENSOR_CORES[architecture], "cp.async"} <= {*report["instructions"]}, report
            assert not (report["default"] and report["spilled"]), report


@on_hopper
def test_the_attention_fits_two_blocks_on_an_sm_and_torch_copies_nothing_to_fp32(
    architecture, triton
):
    step = compile_for(architecture, triton)["attention bf16"]
    assert min(report["blocks_per_sm"] for report in defaults(step["kernels"])) >= 2
    one_tensor = 2 * 8 * 1024 * 128 * 2  # bytes of q
    assert sum(moved for _, _, moved in step["operations"]) < 3 * one_tensor
