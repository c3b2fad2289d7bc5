"""`moe-layers doctor`."""

import json
import re

import pytest

from moe_layers.kernels import status
from moe_recipes.check import doctor
from moe_recipes.hosts import registry
from support.commands import refusal
from support.processes import run


@pytest.mark.slow
def test_the_doctor_finds_that_the_tiny_recipes_can_run():
    found = json.loads(run("sh", "-c", "moe-layers doctor --json --build 2>/dev/null").stdout)
    assert (found["ok"], found["exchange"]["ok"]) == (True, True)
    assert [found["ops"][op]["cpp"]["state"] for op in ("experts", "attention")] == ["built"] * 2
    assert "mutable_defaults" in found["hosts"]["fairseq"]["patches"]
    assert found["hosts"]["fairseq"]["cures"] == found["hosts"]["fairseq"]["patches"]
    assert found["versions"]["fairseq"] == "0.12.2"
    assert found["hosts"]["megatron"]["ok"]
    assert "The tiny recipes can run." in doctor._as_text(found)


@pytest.mark.parametrize(
    ("variables", "state", "remedy"),
    [
        ({}, "can be built", "--build"),
        ({"CXX": "false"}, "unavailable", "set CXX"),
        ({"CXX": "no-such-compiler"}, "unavailable", "unset CXX"),
        ({"MOE_LAYERS_CACHE": "/dev/null/cache"}, "unavailable", "set MOE_LAYERS_CACHE"),
    ],
)
def test_a_kernels_state_comes_with_its_remedy(tmp_path, monkeypatch, variables, state, remedy):
    for name, value in ({"MOE_LAYERS_CACHE": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    found = status.of_backends("experts", build=False)["cpp"]
    assert (found["state"], remedy in found["detail"]) == (state, True)
    assert not list(tmp_path.iterdir())


def test_a_missing_host_gets_the_command_that_installs_it(monkeypatch):
    find = registry.find_spec
    monkeypatch.setattr(registry, "find_spec", lambda name: name != "fairseq" and find(name))
    for said in (refusal("train", "fairseq_lm_tiny"), doctor._host("fairseq")["why"]):
        assert re.search(r"pip install .*\[fairseq\].* && .*--no-deps fairseq==0.12.2", said)
