"""Each patch is needed, and has a row in the docs. Patches last, so this takes a new process."""

from moe_transformers.compat import PATCHES
from support.processes import ROOT, run_python
from support.transformers_models import INDEXER, with_layout

SCRIPT = """
import importlib, os, sys, pytest, torch
from transformers import AutoModelForCausalLM
from transformers.trainer_callback import CallbackHandler

def load():
    return AutoModelForCausalLM.from_pretrained(sys.argv[1])

def indexer():
    return getattr(load().model.layers[0].self_attn, "indexer", None)

def callbacks():
    return CallbackHandler([], load(), None, None, None).callbacks

def starts_from_meta():
    config = load().config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    gain = model.to_empty(device="cpu").model.layers[0].self_attn.indexer.q_gain.data.zero_()
    model.init_weights()
    return gain.all()

def import_without(first):
    names = "layouts_from_config layouts_from_checkpoint layouts_from_meta indexers_in_trainer"
    os.environ["MOE_LAYERS_SKIP_PATCHES"] = ",".join(names.split()[first:])
    importlib.reload(importlib.import_module("moe_transformers"))

with pytest.raises(ValueError, match='attn_implementation="moe_layers"` is not supported'):
    load()
import_without(0)
assert indexer() is None
import_without(1)
with pytest.raises(KeyError, match="layout_version"):
    load()
import_without(2)
assert not indexer().is_dense and not starts_from_meta()
import_without(3)
assert starts_from_meta() and not callbacks()
import_without(4)
assert len(callbacks()) == 1
"""


def test_transformers_alone_refuses_a_layout_and_each_patch_is_needed(tmp_path):
    model = with_layout(INDEXER | {"dense_steps": 3})
    model.model.layers[0].self_attn.indexer.set_step(3)
    model.save_pretrained(tmp_path)
    printed = run_python(SCRIPT, tmp_path, warm=True).stdout
    page = (ROOT / "docs/patches.md").read_text()
    assert len(PATCHES.patches) == 4
    for name in PATCHES.patches:
        assert f"the patch {name} is switched off" in printed
        assert f"| `{name}` |" in page
