"""Recipes and texts as people write them."""

import pytest

from moe_layers import Capacity, Losses, MoEConfig
from moe_recipes.cli import main
from moe_recipes.hosts import find_host
from moe_recipes.loading import bundled, load
from moe_recipes.text import Corpus, load_corpus

TINY = bundled()["fairseq_lm_tiny"].read_text()


def test_overrides_reach_every_level():
    overrides = "moe.top_k=3 moe.losses.z=1e-3 train.lr=3e-4 model.dim=32 out=007 attention=null"
    recipe = load("fairseq_lm_tiny", [*overrides.split(), "host_args=--a 'b c'"])
    assert recipe.moe == MoEConfig(32, 128, 8, 3, losses=Losses(z=1e-3))
    assert (recipe.train.lr, recipe.out, recipe.host_args) == (3e-4, "007", ("--a", "b c"))
    assert load("fairseq_lm_tiny", ["host_args=[--a, 1]"]).host_args == ("--a", "1")
    assert load("megatron_gpt_tiny", ["moe=null"]).moe is None
    assert load("megatron_gpt_tiny", ["moe={top_k: 1}"]).moe.top_k == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("moe.num_expert=4", "moe.num_expert is not a key: did you mean moe.num_experts?"),
        ("train.stpes=null", "did you mean train.steps?"),
        ("moe.top_k=9", "moe.top_k=9 is not allowed: use 1 to num_experts (8)"),
        ("train.steps=ten", "train.steps='ten' is not allowed: use a whole number of at least 1"),
        ("train.steps=[1]", "train.steps='[1]' is not allowed"),
        ("model.dropout=1.5", "model.dropout=1.5 is not allowed"),
        ("model.heads=5", "use a divisor of model.dim (96)"),
        ("model.moe_every=3", "leaves no MoE layer"),
        ("moe=8", "it is a section"),
        ("moe.num_experts=null", "moe.num_experts is missing"),
        ("out=a:b", "fairseq splits a path at ':'"),
        ("parallel.expert=3", "num_experts (8). The nearest that do: expert=4, tensor=1; expert=2"),
        ("parallel.expert=8", "train.micro_batches=4 cannot be shared among 8"),
        ("parallel.pipeline=2", "needs host=megatron"),
        ("parallel.expert_tensor=2", "not allowed in fairseq"),
        ("attention.block=32", "attention.mode is missing"),
        ("attention={mode: dense, layers: [2]}", "use some of 0 to 1"),
        ("attention={mode: fixed, num_random_blocks: 1}", "num_random_blocks does not apply"),
        ("steps", "write key=value"),
        ("host=megatorn", "did you mean megatron?"),
        ("host_args='", "cannot be split"),
        ("data.text=missing.txt", "data.text=missing.txt: it cannot be read"),
    ],
)
def test_a_bad_override_is_refused_and_nothing_is_written(tmp_path, capsys, override, message):
    assert main(["train", "fairseq_lm_tiny", f"out={tmp_path}/run", override]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it holds no keys"),
        ("- a", "it holds no keys"),
        ("out: x", "host is missing"),
        (TINY + "out: again", "out is given twice"),
        (TINY + "train:\n  steps: 5", "train.steps is given twice"),
        ("a:\n\tb: 1", "line 2: not valid YAML"),
        ("a: &x {b: *x}", "nested too deeply"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"bad.yaml: .*{message}"):
        load(str(tmp_path / "bad.yaml"))


def test_an_unknown_recipe_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean megatron_gpt_tiny"):
        load("megatron_tiny")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_change_nothing(tmp_path, encoding, newline):
    path = tmp_path / "mon récit.txt"
    path.write_text(TINY, encoding, newline=newline)
    assert load(str(path)) == load("fairseq_lm_tiny")
    text = "Größe, 大小\n" * 200
    path.write_text(text, encoding, newline=newline)
    assert b"".join(load_corpus(load("fairseq_lm_tiny", [f"data.text={path}"]))) == text.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "it is empty"),
        ("one\ntwo\nGröße".encode("latin-1"), "line 3 is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1 holds a zero byte"),
    ],
)
def test_a_bad_text_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_corpus(load("fairseq_lm_tiny", [f"data.text={tmp_path}/text"]))


def test_a_preset_fills_in_what_the_recipe_leaves_open():
    moe = load("fairseq_lm_tiny", ["moe.preset=switch", "moe.capacity.factor=3"]).moe
    assert (moe.top_k, moe.noise.jitter, moe.capacity) == (2, 0.01, Capacity(3, eval_factor=2))
    moe = load("fairseq_lm_tiny", ["moe.preset=switch", "moe.capacity=null", "moe.top_k=null"]).moe
    assert (moe.top_k, moe.capacity) == (1, None)


@pytest.mark.parametrize(("counts", "groups"), [("16,32", 8), ("16,4", 1)])
def test_a_preset_suits_every_layers_number_of_experts(counts, groups):
    recipe = load(
        "fairseq_lm_tiny", ["moe.preset=deepseek_v3", f"model.experts_per_layer={counts}"]
    )
    assert [layer.routing.groups for layer in recipe.moe_layers] == [groups] * 2


def test_routing_at_its_default_is_left_to_host_args():
    assert [path for path in load("fairseq_lm_tiny").moe_options if "." in path] == ["routing.bias"]


def test_fairseq_does_not_read_the_whole_corpus_for_each_sequence(tmp_path):
    from fairseq.data.data_utils import load_indexed_dataset

    find_host("fairseq").write_data(Corpus(text := bytes(range(256)) * 400, b"a"), tmp_path)
    items = load_indexed_dataset(str(tmp_path / "train"))
    assert max(items.sizes) < 5000
    assert [int(token) - 4 for item in items for token in item] == list(text)
