"""Our pretrain script needs nothing of the recipes."""

from support.megatron_flags import SPEC
from support.processes import run_python

TRAIN = """
import runpy, sys
sys.modules["moe_recipes"] = None  # importing it now fails
runpy.run_module("moe_megatron.pretrain", run_name="__main__")
"""


def test_it_trains_and_saves_without_the_recipe_package(tiny, tmp_path):
    flags = f"{tiny} {SPEC} --train-iters 1 --save {tmp_path} --metrics-file {tmp_path}/metrics"
    result = run_python(TRAIN, *flags.split(), env={"CUDA_VISIBLE_DEVICES": ""}, warm=True)
    assert "step 1/1 | loss" in result.stdout
