"""A program written for version 0.1 keeps working. Additions pass; removals and changes fail."""

import json
import sys

import pytest
import torch

from support import pickled_modules, surface
from support.processes import FIXTURES, ROOT, run, run_python

RELEASE = FIXTURES / "release_0_1"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
MEGATRON = pytest.param("megatron", marks=pytest.mark.megatron)
PATCHES = {
    "fairseq": """
        mutable_defaults checkpoint_classes atomic_checkpoints broadcast_objects encoder_fast_path
        torch_version_suffix numpy_aliases bf16_without_tpu fp16_on_cpu overflow_on_cpu
        pytorch_ddp_on_cpu prefetch_at_exit
        """,
    "megatron": """
        cuda_device cuda_tensor_types cuda_streams cuda_random_state cuda_presence compiled_fusions
        random_state_tracker rotary_device checkpoint_writer router_without_transformer_engine
        own_experts_with_biases torch_norm_under_sequence_parallelism distributed_optimizer_steps
        training_start_up
        """,
}
SWITCH_OFF_EACH = """
import importlib, os, sys
from moe_layers.compat.registry import patches_of
host, *names = sys.argv[1:]
importlib.import_module(f"moe_{host}.compat").install(*[True] * (host == "megatron"))
every = {*patches_of(host).enabled()}
for name in names:
    os.environ["MOE_LAYERS_SKIP_CURES"] = name
    assert every - {*patches_of(host).enabled()} == {name}, name
"""


@pytest.mark.parametrize("part", ["core", "fairseq", MEGATRON])
@pytest.mark.quick
def test_every_name_flag_and_key_is_still_there(tmp_path, part):
    file = tmp_path / "today.json"
    run(sys.executable, "-m", surface.__name__, part, file, env=NO_GPU, warm=True)
    released, today = (json.loads(one.read_text()) for one in (RELEASE / f"{part}.json", file))
    for name in [name for name in released if name.startswith("with megatron-core")]:
        if name != surface.with_this_megatron():
            del released[name]
    found = surface.breaks(released, today)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("host", ["fairseq", MEGATRON])
def test_each_patch_is_switched_off_by_its_name(host):
    run_python(SWITCH_OFF_EACH, host, *PATCHES[host].split(), env=NO_GPU, warm=True)


@pytest.mark.parametrize(
    "name", ["MOE_LAYERS_ALLOW_CHANGES", "MOE_LAYERS_CACHE", "MOE_LAYERS_TUNE", "CXX"]
)
def test_the_source_still_names_each_variable(name):
    """What each one does is tested beside the code that reads it."""
    assert any(f'"{name}"' in file.read_text() for file in ROOT.glob("moe_layers/**/*.py"))


@pytest.mark.parametrize("name", ["steered", "noisy", "bigbird", "custom"])
def test_a_module_that_was_pickled_whole_gives_the_same_results(name):
    module, inputs, expected = torch.load(RELEASE / "modules.pt", weights_only=False)[name]
    torch.testing.assert_close(pickled_modules.results(module, inputs), expected)
    module.load_state_dict(module.state_dict())
    module.reset_parameters()
    assert type(module).__name__ in repr(module)


def described(value):
    return dict(surface._describe("name", value))


@pytest.mark.parametrize(
    ("today", "is_broken"),
    [
        (lambda a, b=1, more=0, *, c=2, other=None: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, *, c=2: 0, True),
        (lambda a, renamed=1, *, c=2: 0, True),
        (lambda a, more=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda a, b=1, *, c=2, needed: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (7, True),
    ],
)
def test_the_comparison_tells_a_changed_signature_from_an_addition(today, is_broken):
    released = described(lambda a, b=1, *, c=2: 0)
    assert bool(surface.breaks(released, described(today))) == is_broken


@pytest.mark.parametrize(
    ("released", "today", "is_broken"),
    [
        ({"choices": ["a"]}, {"choices": ["a", "b"]}, False),
        ({"choices": ["a"]}, {}, False),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, True),
        ({}, {"choices": ["a"]}, True),
        ({"must define": ["a"]}, {"must define": []}, False),
        ({"must define": []}, {"must define": ["a"]}, True),
        ({"unpacks as": ["a"]}, {"unpacks as": ["a", "b"]}, True),
        ({"default": "1"}, {"default": "2"}, True),
    ],
)
def test_the_comparison_of_other_facts(released, today, is_broken):
    assert bool(surface.breaks({"name": released}, {"name": today, "new": {}})) == is_broken
    assert surface.breaks({"name": released}, {}) == ["name is gone"]
