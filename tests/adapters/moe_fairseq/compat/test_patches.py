"""Each patch is needed, and the hook that installs them leaves everyone else alone."""

import pickle
import re
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from moe_fairseq.compat import PATCHES
from support.processes import run, run_python

PROBES = Path(__file__).with_name("probes.py")
SYMPTOMS = {
    "mutable_defaults": "mutable default",
    "plugin_on_demand": "the stock trainer",  # before any probe that imports the plugin
    "checkpoint_classes": "Weights only load failed",
    "atomic_checkpoints": "written in place",
    "broadcast_objects": "Weights only load failed",
    "encoder_fast_path": "Mask Type should be defined",
    "torch_version_suffix": "invalid literal for int()",
    "numpy_aliases": "interpolation",
    "bf16_without_tpu": "xm",
    "fp16_on_cpu": "CUDA",
    "overflow_on_cpu": "CUDA",
    "pytorch_ddp_on_cpu": "device_ids",
    "prefetch_at_exit": "terminate called",
    "awaited_save": "unexpected pos",
    "trainer_class": "it trained without the balance loss",
}
# These are independent of each other, so one process shows that each is needed.
SYMPTOMS_TOGETHER = {
    "plugin_for_checkpoints": "KeyError(\"'_name'\")",  # before the plugin is imported
    "plugin_by_name": "FileNotFoundError",
    "converted_speech_models": "task_state",
    "bert_init_on_meta": "Cannot copy out of meta tensor",
    "denoising_flags": "conflicting option string",
    "mbart_translation": "no attribute 'args'",
    "ranking_criterion": "Must set --criterion=sentence_ranking",
    "allowed_tokens": "unexpected keyword argument 'prefix_allowed_tokens_fn'",
    "gathering_on_cpu": "torch.cuda.ByteTensor not available",
    "command_line": "--is-moe",
    "users_names_first": "duplicate",
}
IN_TEST_HOOKS = {
    "loaded_weights",
    "literals_only",
    "dummy_batches",
    "expert_gradients",
    "no_future_mask",
    "resumed_wandb_config",
    "sharded_load",
    "traceable_decoder",
}
# These are in generation/test_translating.py.
IN_TEST_HOOKS |= {"split_generation", "mapped_checkpoints", "shared_batches"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_every_probe_passes_with_the_patches(data):
    assert SYMPTOMS.keys() | SYMPTOMS_TOGETHER.keys() | IN_TEST_HOOKS == PATCHES.patches.keys()
    run(sys.executable, PROBES, data, *SYMPTOMS, env=NO_GPU)


@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_probe_fails_without_its_patch(data, name):
    result = run(
        sys.executable,
        PROBES,
        data,
        name,
        env=NO_GPU | {"MOE_LAYERS_SKIP_PATCHES": name},
        check=False,
        warm=True,
    )
    assert result.returncode != 0
    assert SYMPTOMS[name] in result.stdout.rpartition("Traceback")[2]


@pytest.mark.parametrize("skipped", [False, True], ids=["patched", "unpatched"])
def test_the_independent_probes_pass_only_with_their_patches(data, skipped):
    env = NO_GPU | {"MOE_LAYERS_SKIP_PATCHES": ",".join(SYMPTOMS_TOGETHER) * skipped}
    words = (PROBES, data, "--each", *SYMPTOMS_TOGETHER)
    printed = run(sys.executable, *words, env=env, warm=True).stdout
    results = dict(re.findall(r"^probe (\w+): (.*)", printed, re.M))
    for name, symptom in SYMPTOMS_TOGETHER.items():
        assert symptom in results[name] if skipped else results[name] == "passed", results[name]


def test_the_hook_imports_nothing_early_and_changes_nothing_else():
    run_python("""
import sys
assert not [name for name in sys.modules if "moe" in name or name in ("torch", "fairseq")]
import dataclasses, numpy, torch
before = dataclasses.dataclass, torch.load, torch.tensor
import fairseq
assert before == (dataclasses.dataclass, torch.load, torch.tensor)
assert "fairseq" not in str(torch.serialization.get_safe_globals())
assert "moe_fairseq" not in sys.modules and "int" not in vars(numpy)
""")


def test_the_hook_has_an_off_switch():
    result = run_python("import fairseq", env={"MOE_LAYERS_SKIP_CURES": "all"}, check=False)
    assert "mutable default" in result.stdout


def test_a_checkpoint_that_names_any_other_class_is_still_refused(tmp_path):
    from fairseq import checkpoint_utils

    torch.save({"other": Fraction(1, 2)}, tmp_path / "other.pt")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "other.pt"))
