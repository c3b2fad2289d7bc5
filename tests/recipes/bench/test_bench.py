"""`moe-layers bench`. No test asserts a speed."""

import functools
import json
import sys

import pytest
import torch

from moe_layers import MoEConfig
from moe_recipes.bench import attention, layer, race, timing
from support.commands import command, refusal
from support.processes import run

CPU = torch.device("cpu")
SIZES = "--tokens 33 --model-dim 16 --hidden-dim 8 --experts 4 --top-k 2 --rounds 1"


@pytest.mark.slow
def test_the_layer_beside_the_installed_peers(tmp_path):
    words = f"moe-layers bench layer {SIZES} --json {tmp_path / 'figures.json'}"
    assert "TFLOP/s" in run(*words.split(), env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    report = json.loads((tmp_path / "figures.json").read_text())
    assert {"bound", "Megatron", "transformers grouped_mm", "transformers loop"} < {
        *report["results"]
    }
    ours = report["results"]["moe-layers"]
    assert ours["tflops"] * ours["ms"] * 1e9 == pytest.approx(18 * 33 * 2 * 16 * 8)
    assert all("No module named" in reason for reason in report["left_out"].values())


def test_the_attention_beside_dense():
    pattern, peers = attention.big_bird(16), (attention.DENSE,)
    report = attention.measure(pattern, (2, 200, 8), torch.float32, CPU, rounds=1, peers=peers)
    assert report["results"].keys() == {"moe-layers", "dense"}
    assert report["live_blocks"] == pattern.build(2, 13).tril().sum()


def test_a_peer_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setitem(layer.PEERS, "wrong", lambda ours: (ours, lambda x: 1.01 * ours(x).hidden))
    report = layer.measure(MoEConfig(8, 8, 4), 9, torch.float32, CPU, rounds=1, peers=["wrong"])
    assert "is off by" in report["left_out"]["wrong"]
    with pytest.raises(ValueError, match="moe-layers is off by"):
        wrong = race.Contender(lambda: [torch.ones(3, 3)], 1)
        race.race({race.OURS: lambda: wrong}, [torch.eye(3)], CPU, 1)


@pytest.mark.parametrize(
    ("result", "rows", "factor"),
    [(0, slice(7, 8), torch.nan), (0, slice(None), 1.05), (2, slice(-1, None), 0)],
)
def test_ours_must_agree_in_every_row_of_every_result(result, rows, factor):
    expected = list(torch.randn(3, 500, 64, dtype=torch.bfloat16))
    race.check_agreement(race.OURS, found := [one.clone() for one in expected], expected)
    found[result][rows] *= factor
    with pytest.raises(ValueError, match="moe-layers is off by"):
        race.check_agreement(race.OURS, found, expected)


def test_a_peer_in_bf16_may_route_three_of_16_tokens_elsewhere():
    found = (expected := torch.randn(16, 64, dtype=torch.bfloat16)).clone()
    found[:3] = 0
    race.check_agreement("peer", [found], [expected])
    found[3] = 0
    with pytest.raises(ValueError, match="peer is off by"):
        race.check_agreement("peer", [found], [expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_zero_raises_no_alarm(dtype):
    report = attention.measure(attention.big_bird(16), (2, 1, 16), dtype, CPU, rounds=1, peers=())
    assert race.OURS in report["results"]


def test_our_figure_is_saved_before_a_peer_can_end_the_process(monkeypatch, tmp_path):
    monkeypatch.setitem(layer.PEERS, "fatal", lambda ours: sys.exit(9))
    with pytest.raises(SystemExit):
        command(*f"bench layer {SIZES} --device cpu --peers fatal --json".split(), tmp_path / "out")
    report = json.loads((tmp_path / "out").read_text())
    assert report["results"][race.OURS]["ms"] > 0 and not report["finished"]


def test_a_graph_is_timed_only_if_it_was_captured_and_its_replay_agrees(monkeypatch):
    def captured(step):
        if step is steps["refused"]:
            raise RuntimeError("operation not permitted when stream is capturing")
        return (lambda: [torch.zeros(3, 3)]) if step is steps["stale"] else step

    monkeypatch.setattr(timing, "captured", captured)
    steps = {name: lambda: [torch.eye(3)] for name in (race.OURS, "refused", "stale", "host")}
    builders = {
        name: functools.partial(race.Contender, step, 1, capturable=name != "host")
        for name, step in steps.items()
    }
    report = race.race(builders, [torch.eye(3)], CPU, 1, heading={"title": ""}, cuda_graph=True)
    assert [*report["results"]] == [*steps, "moe-layers (graph)"]
    assert [*report["left_out"]] == ["refused (graph)", "stale (graph)"]
    assert "left out: RuntimeError: operation not permitted" in race.table(report)
    assert "needs --device cuda" in refusal("bench", "layer", "--cuda-graph", "--device=cpu")


def test_a_shape_beyond_all_memory_is_refused():
    assert "does not fit" in refusal("bench", "layer", "--tokens", 10**15, "--device=cpu")
