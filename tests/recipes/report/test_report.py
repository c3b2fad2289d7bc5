"""`moe-layers report`."""

import json
from html.parser import HTMLParser

from moe_layers.monitoring.step_log import StepLog
from moe_recipes.recipe.loading import load
from moe_recipes.report.history import read_history
from moe_recipes.run import resume
from support.commands import command, refusal
from support.step_logs import COLLAPSED, EVEN, log_steps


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


def test_a_plain_runs_names_stay_text_and_its_file_must_be_clear(tmp_path):
    name = "<script>$x_$"
    step = {"step": 1, "loss": 2, "tokens_per_expert": [[1, 3]], "layers": [name]}
    validated = {"step": 1, "pairs": {name: {"loss": 1}}, "tokens_per_expert": [{name: [1, 3]}]}
    for file, record in (("a.jsonl", step), ("a.valid.jsonl", validated), ("b.jsonl", {"text": 1})):
        (tmp_path / file).write_text(json.dumps(record) + "\n")
    command("report", tmp_path)
    page = Page(tmp_path / "report.html")
    assert page.text.count(name) == 4 and "#1\xa075%, #0\xa025%" in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    assert "line 1 is damaged" in refusal("report", tmp_path / "b.jsonl")
    (tmp_path / "b.jsonl").write_text(json.dumps(step) + "\n")
    assert "several metrics files" in refusal("report", tmp_path)


def test_validation_the_learning_rate_and_the_indexers_have_their_curves(tmp_path):
    steps = [{"step": 0, "valid_loss": 5.0}]
    for step in range(1, 1201):
        steps += [{"step": step, "loss": 2, "lr": step, "indexer_loss": 1, "indexer_recall": 0.5}]
    steps[700]["valid_loss"] = 3.0
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(one) + "\n" for one in steps))
    command("report", tmp_path)
    page = Page(tmp_path / "report.html")
    assert [found["alt"].removesuffix(" by step") for tag, found in page.tags if tag == "img"] == [
        "Loss", "Held-out loss", "Learning rate", "Indexers' loss", "Indexers' recall",
    ]  # fmt: skip
    assert "20.09 at step 700" in page.text
    curves = read_history(str(tmp_path)).curves
    assert curves["valid_loss"] == ([0, 700], [5, 3])
    assert curves["lr"][1][:2] == [2, 5]  # the means of three steps
