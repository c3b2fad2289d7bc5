"""Hosts that other packages register by entry point."""

import importlib
import json
import math
import re
import shlex
import sys
import tomllib

import pytest

from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.aliases import ALIASES
from moe_recipes.hosts import find_host, host_for_format
from moe_recipes.recipe.building import from_json, to_json
from moe_recipes.recipe.loading import bundled, load
from support.commands import SMALL, command, refusal
from support.processes import FIXTURES, ROOT, run

SECTION = (ROOT / "docs/extending.md").read_text().partition("\n## A host\n")[2].split("\n## ")[0]
PLAIN = ["megatron_gpt_tiny", "host=plain", "train.device=cpu"]


def install(folder, monkeypatch, modules, hosts):
    """Leave in `folder` what pip would leave in site-packages."""
    (info := folder / "outside-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in hosts.items()]
    (info / "entry_points.txt").write_text("\n".join(["[moe_layers.hosts]", *lines]))
    for name, code in modules.items():
        (folder / name).write_text(code)
        monkeypatch.delitem(sys.modules, name.removesuffix(".py"), raising=False)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.fixture
def documented(tmp_path, monkeypatch):
    """Installs the package that docs/extending.md shows, and goes to an empty folder."""
    modules = dict(re.findall("```python\n# (\\S+)\n(.*?)```", SECTION, re.S))
    project = tomllib.loads(re.search("```toml\n(.*?)```", SECTION, re.S)[1])["project"]
    install(tmp_path / "site", monkeypatch, modules, project["entry-points"]["moe_layers.hosts"])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "site"


def test_the_documented_host_trains_evaluates_and_generates(tmp_path, documented):
    (text := tmp_path / "text").write_text("The jumping-fox." * 600)
    lines = re.findall("^moe-layers .*", SECTION, re.M)
    train, evaluate, generate = (shlex.split(line) for line in lines)

    def said(*words):
        return run(*words, env={"PYTHONPATH": documented}, cwd=tmp_path).stdout.splitlines()[-1]

    small = ["model.dim=32", "data.sequence_length=16", "train.steps=60", "train.lr=2e-2"]
    said(*train, f"data.text={text}", *small, "train.device=cpu")
    losses = [step["loss"] for step in read_metrics(tmp_path / "runs/plain/metrics.jsonl")[0]]
    assert (len(losses), losses[0]) == (60, pytest.approx(math.log(256), abs=0.5))
    result = json.loads(said(*evaluate, "--json"))
    assert (result["step"], result["tokens"]) == (60, 16 * 600 // 20)
    assert result["loss"] < 0.5
    assert said(*generate, "--temperature=0", "--max-tokens=11") == "The jumping-fox"
    assert "runs/plain/report.html" in command("report", "runs/plain")


@pytest.mark.slow
def test_the_documented_host_resumes_exactly(tmp_path, documented):
    settings = [*PLAIN, *SMALL, "moe.preset=deepseek_v3", "moe.noise.jitter=0.1"]
    command("train", *settings, "out=whole")
    command("train", *settings, "out=parts", "train.stop_after=3")
    command("train", *settings, "out=parts")
    whole, parts = (read_metrics(tmp_path / out / "metrics.jsonl")[0] for out in ("whole", "parts"))
    assert (len(whole), whole) == (6, parts)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "parallel.expert=2"], "parallel.expert=2 is not supported by host=plain: use 1"),
        (["train", "model.rope_base=10"], "model.rope_base=10 is not supported by host=plain"),
        (["train", "attention.mode=dense"], "attention.mode=dense is not supported by host=plain"),
        (["train", "host_args=--fast"], "host_args is not supported by host=plain"),
        (["plan"], "PlainHost cannot run `moe-layers plan`: use another host, or add `weights`"),
        (["verify"], "PlainHost cannot run `moe-layers verify`"),
    ],
)
def test_what_a_host_lacks_is_refused_by_name(tmp_path, documented, words, message):
    assert message in refusal(words[0], *PLAIN, *words[1:])
    assert list(tmp_path.iterdir()) == [documented]


@pytest.mark.slow
def test_a_host_for_version_0_1_trains_evaluates_and_generates(tmp_path, monkeypatch):
    modules = {"bigram_host.py": (FIXTURES / "host_0_1.py").read_text()}
    install(tmp_path / "site", monkeypatch, modules, {"bigram": "bigram_host:BigramHost"})
    (text := tmp_path / "text").write_text("abcd" * 2000)
    settings = ["megatron_gpt_tiny", "host=bigram", f"data.text={text}", "train.device=cpu"]
    command("train", *settings, "train.steps=30", f"out={tmp_path}/run")
    assert json.loads(command("eval", tmp_path / "run", "--json"))["loss"] < 0.1
    assert (
        command("generate", tmp_path / "run", "--prompt=b", "--max-tokens=4", "--top-k=1")
        == "bcdab\n"
    )
    assert json.loads(command("plan", *settings, "moe=null", "--json"))["parameters"] == 256 * 256
    assert "OK" in command("verify", *settings, "--steps=1")
    assert find_host("bigram").patches() == ["none_needed"]


def test_a_subclass_of_our_host_may_extend_either_name_of_patches(tmp_path, monkeypatch):
    code = """
from moe_recipes.hosts import Host
from moe_megatron.recipe import MegatronHost
class Quiet(MegatronHost):
    def patches(self): return ["first"]
class Derived(Quiet):
    def cures(self): return [*super().cures(), "second"]
"""
    install(tmp_path, monkeypatch, {"derived.py": code}, {"derived": "derived:Derived"})
    assert find_host("derived").patches() == find_host("derived").cures() == ["first", "second"]
    assert type(host_for_format("megatron")).__name__ == "MegatronHost"
    assert host_for_format("transformers") is None


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_is_the_module_itself(alias):
    assert importlib.import_module(alias) is importlib.import_module(ALIASES[alias])


@pytest.mark.parametrize("name", bundled())
def test_a_recipe_reaches_a_training_script_unchanged(name):
    recipe = load(name, ["host_args=--a 'b c'", "moe.capacity.factor=1", "data.text_key=body"])
    assert from_json(to_json(recipe)) == recipe
