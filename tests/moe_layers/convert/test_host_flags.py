"""A host's flags come from its adapter."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support.processes import FIXTURES, run_python

# A host, the recipes and numpy are absent from an installation of the core alone.
SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(["fairseq", "megatron", "moe_recipes", "numpy"]))
if "bare" in sys.argv:
    import importlib.metadata, torch
    importlib.metadata.entry_points = lambda **_: importlib.metadata.EntryPoints()
from moe_layers import convert_checkpoint, upcycle_checkpoint
fixtures, out = sys.argv[1:3]
print(json.dumps([
    upcycle_checkpoint(f"{out}/dense.safetensors", f"{out}/model.safetensors", {"num_experts": 4}),
    convert_checkpoint(f"{out}/model.safetensors", f"{out}/megatron"),
    convert_checkpoint(f"{fixtures}/fairseq_format_1.pt", f"{out}/model.pt"),
]))
"""


@pytest.mark.parametrize("checkout", ["installed", "bare"])
def test_the_core_alone_converts_and_gets_each_adapters_flags(tmp_path, checkout):
    dense = {f"decoder.layers.0.mlp.linear_fc{n}.weight": torch.ones(8, 8) for n in (1, 2)}
    settings = {"num_layers": 1, "add_bias_linear": False}
    facts = {"format": 1, "host": "megatron", "step": 0, "settings": settings}
    save_file(dense, tmp_path / "dense.safetensors", {"moe_layers": json.dumps(facts)})
    printed = run_python(SCRIPT, FIXTURES, tmp_path, checkout).stdout.splitlines()[-1]
    merged, megatron, fairseq = map(" ".join, json.loads(printed))
    assert merged == ""
    assert megatron == (
        "--spec moe_megatron layer_spec --num-layers 1 --disable-bias-linear --num-experts 4 "
        "--moe-ffn-hidden-size 8 --moe-aux-loss-coeff 0.01"
    )
    assert fairseq.startswith("--criterion moe_cross_entropy ")
    assert "--moe-expert-count 4" in fairseq
