"""`doctor`, `report`, and the warning of collapse."""

import json
import re
from html.parser import HTMLParser

import pytest

from moe_layers.kernels import status
from moe_layers.monitoring.step_log import StepLog
from moe_recipes.check import doctor
from moe_recipes.hosts import registry
from moe_recipes.recipe.loading import load
from moe_recipes.report.history import read_history
from moe_recipes.run import resume
from support.commands import command, refusal
from support.processes import run

EVEN, COLLAPSED = [25] * 8, [99, 98, 0, 1, 0, 2, 0, 0]


def test_the_doctor_finds_that_the_tiny_recipes_can_run():
    found = json.loads(run("sh", "-c", "moe-layers doctor --json --build 2>/dev/null").stdout)
    assert (found["ok"], found["exchange"]["ok"]) == (True, True)
    assert [found["ops"][op]["cpp"]["state"] for op in ("experts", "attention")] == ["built"] * 2
    assert "mutable_defaults" in found["hosts"]["fairseq"]["cures"]
    assert found["hosts"]["megatron"]["ok"]
    assert "The tiny recipes can run." in doctor._as_text(found)


@pytest.mark.parametrize(
    ("variables", "state", "cure"),
    [
        ({}, "can be built", "--build"),
        ({"CXX": "false"}, "unavailable", "set CXX"),
        ({"CXX": "no-such-compiler"}, "unavailable", "unset CXX"),
        ({"MOE_LAYERS_CACHE": "/dev/null/cache"}, "unavailable", "set MOE_LAYERS_CACHE"),
    ],
)
def test_a_kernels_state_comes_with_its_cure(tmp_path, monkeypatch, variables, state, cure):
    for name, value in ({"MOE_LAYERS_CACHE": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    found = status.of_backends("experts", build=False)["cpp"]
    assert (found["state"], cure in found["detail"]) == (state, True)
    assert not list(tmp_path.iterdir())


def test_a_missing_host_gets_the_command_that_installs_it(monkeypatch):
    find = registry.find_spec
    monkeypatch.setattr(registry, "find_spec", lambda name: name != "fairseq" and find(name))
    for said in (refusal("train", "fairseq_lm_tiny"), doctor._host("fairseq")["why"]):
        assert re.search(r"pip install .*\[fairseq\].* && .*--no-deps fairseq==0.12.2", said)


def log_steps(log, loads):
    for step, load_now in enumerate(loads, start=1):
        record = {"step": step, "loss": 1 / step, "tokens": 100, "dropped": 0.5}
        log.write(record | {"tokens_per_expert": [EVEN, load_now]})


def test_collapse_is_told_once_until_it_has_passed(capsys):
    log_steps(StepLog(None), [EVEN] * 30 + [COLLAPSED] * 70 + [EVEN] * 20 + [COLLAPSED] * 20)
    told = re.findall(r"MoE layer (\d): .* up to (\d+), (\d) of 8", capsys.readouterr().err)
    assert told == [("2", "60", "6"), ("2", "140", "6")]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_file_in_which_text_stays_text(tmp_path):
    outs = [tmp_path / '<script>alert("$x_$")<b> é', tmp_path / "dense"]
    for out, settings in zip(outs, ([], ["moe=null", "attention=null"]), strict=True):
        out.mkdir()
        resume.save_settings(
            recipe := load("megatron_gpt_sparse_tiny", [f"out={out}", *settings]), "0"
        )
        if recipe.moe:
            log_steps(StepLog(recipe.metrics), [EVEN] * 700 + [COLLAPSED] * 100)
        else:
            recipe.metrics.write_text('{"step": 1, "loss": 2}\n{"step": 2, "lo')
    command("report", *outs)
    page = Page(outs[0] / "report.html")
    assert str(outs[0]) in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    links = [found[name] for _, found in page.tags for name in ("src", "href") if name in found]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    pictures = [found["alt"].split()[0] for tag, found in page.tags if tag == "img"]
    assert pictures == ["Loss", "Throughput", "Dropped", "Load", "Load", "The", "The"]
    assert page.text.count("has collapsed") == 1

    history = read_history(str(outs[0]))
    assert [values[0] for values in history.curves["loss"]] == [1.5, 0.75]
    assert history.loads[1][-1].tolist() == [2 * count for count in COLLAPSED]
    assert "is no report" in refusal("report", outs[0], "-o", outs[1] / "run.json")
    assert "holds no run.json" in refusal("report", tmp_path)
