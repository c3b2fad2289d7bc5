"""`python -m moe_megatron SCRIPT`, and the patches that it installs."""

import sys

import pytest

from support.megatron_flags import SPEC
from support.processes import run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SCRIPT = """
import sys, types, torch, neighbour
from megatron.core.transformer.spec_utils import import_module
from moe_megatron.config.options import PluginOptions
ours = PluginOptions.of(types.SimpleNamespace())
print(__name__, sys.argv[1:], ours.moe, import_module(sys.argv[2:4]).module.__name__)
print(torch.zeros(1, device="cuda").cuda().device, torch.cuda.is_available(), torch.zeros(1).type())
"""


def launch(*arguments, **options):
    return run(sys.executable, "-m", "moe_megatron", *arguments, env=NO_GPU, **options)


def test_a_script_gets_its_own_flags_and_the_patches(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("import torch; torch.ones(1, device='cuda')")
    output = launch(
        tmp_path / "script.py", *SPEC.split(), "--moe-backend=cpp", "--moe-b", "1"
    ).stdout
    theirs = [*SPEC.split(), "--moe-b", "1"]
    assert f"__main__ {theirs} {{'backend': 'cpp'}} LayerWithFusedMoE" in output
    assert "cpu False torch.FloatTensor" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "missing.py is not a file"),
        ("script.py --moe-backend cpp", "--moe-backend would have no effect: add --spec"),
        (f"script.py {SPEC} --num-experts=4 --use-torch-fsdp2", "cannot honour --use-torch-fsdp2"),
        (f"script.py {SPEC} --moe-dropout 2", "--moe-dropout=2.0 is not allowed"),
    ],
)
def test_bad_use_is_refused(tmp_path, arguments, message):
    (tmp_path / "script.py").touch()
    result = launch(*arguments.split(), cwd=tmp_path, check=False)
    assert result.returncode == 2
    assert message in result.stdout
