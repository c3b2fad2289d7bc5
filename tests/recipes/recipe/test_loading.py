"""Recipes as people write them."""

import pytest

from moe_layers import Capacity, Losses, MoEConfig
from moe_recipes.cli import main
from moe_recipes.recipe.loading import bundled, load
from support.processes import run_python

TINY = bundled()["fairseq_lm_tiny"].read_text()


def tenfold(level):
    keys = ", ".join(f"k{n}: *a{level - 1}" for n in range(10))
    return f"a{level}: &a{level} {{{keys}}}\n"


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
        ("out=run_${SLURM_JOB_ID}", "would take ${...} for a reference"),
        ("data.binarized=${DATA}/bin", "would take ${...} for a reference"),
        ("train.init_from=${RUN}", "would take ${...} for a reference"),
        ("host_args=--wandb-project=${USER}", "would take ${...} for a reference"),
        ("host_args=--wandb-project ???", "for a missing value"),
        ("out=a\\'b", "cannot read a backslash before a quote"),
        ("data.source_key=en", "names a column of no file"),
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
        ("parallel.nodes=3", "use a divisor of the number of ranks (1)"),
        ("model.kv_heads=2", "model.kv_heads=2 is not supported by host=fairseq: use null"),
        ("model.vocab_size=200", "too small for the tokenizer: use at least 260"),
        ("model.dense_layers=2", "leaves no MoE layer"),
        ("data.source=a", "data.source does not suit model.encoder_layers=0"),
        ("data.tokenizer=no/such/file.model", "names no tokenizer's file"),
        ("data.binarized=nowhere", "must hold one dict.txt"),
        ("data.text=", "data.text is empty"),
        ("train.init_from=nowhere", "does not exist"),
        ("extends=other", "write it in a recipe file"),
        ("modle=null", "did you mean model?"),
        ("lr=3", "did you mean train.lr?"),
        ("zzz=3", "data.*, extends, host, "),
        ("parallel.tensor=5", "parallel.tensor=5 is not allowed: use a divisor of moe.hidden_dim"),
        ("attention={mode: bigbird, block: 20}", "line: attention.block=20 is not allowed"),
        ("data={binarized: a, valid: a}", "it would be trained on"),
        ("train={<<: {lr: 1}}", "<< is not supported"),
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
        ("[" * 500_000, "nested too deeply"),
        (TINY + "model:\n  moe_every: 1", "line 28: model is given twice"),
        (TINY.replace("top_k", "topk"), "line 19: moe.topk is not a key: did you mean moe.top_k"),
        ("extends: bad.yaml", "it extends itself"),
        ("extends: fairseq_lm_tine", "did you mean fairseq_lm_tiny"),
        ("# " + "long" * 2**18, "too large"),
        (f"a: &x [{'1,' * 5000}]\n" + "".join(f"b{n}: *x\n" for n in range(9000)), "too many"),
        ("a0: &a0 1\n" + "".join(map(tenfold, range(1, 8))), "too many"),
    ],
    ids=range(15),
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


def test_a_recipe_extends_another_from_its_own_folder(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/wide.yaml").write_text(
        "extends: megatron_gpt_sparse_tiny\nmodel: {dim: 128}\nhost_args: --a"
    )
    (child := tmp_path / "child.yaml").write_text(
        "attention: null\nextends: base/wide.yaml\nmodel: {layers: 4}\nmoe: {top_k: 1}"
    )
    same = "model.dim=128 host_args=--a attention=null model.layers=4 moe.top_k=1"
    assert load(str(child)) == load("megatron_gpt_sparse_tiny", same.split())
    (tmp_path / "base/wide.yaml").write_text("extends: megatron_gpt_tiny\nmodel: {dimm: 128}")
    with pytest.raises(ValueError, match=r"child.yaml: line 2 of .*wide.yaml: model.dimm"):
        load(str(child))


@pytest.mark.parametrize("blank", ["moe:\n  # top_k: 1", "moe: {}", "train:\n  lr:", "attention:"])
def test_what_is_left_blank_is_inherited(tmp_path, blank):
    (child := tmp_path / "child.yaml").write_text(f"extends: megatron_gpt_sparse_tiny\n{blank}\n")
    assert load(str(child)) == load("megatron_gpt_sparse_tiny")


def test_help_and_refusals_load_neither_torch_nor_a_host(tmp_path):
    """That is what makes them quick."""
    code = """
import contextlib, sys
from moe_recipes.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"numpy", "yaml"} & {*sys.modules}
open("blank.txt", "w").write(" ")
for recipe in ("fairseq_lm_tiny", "megatron_gpt_tiny"):
    for wrong in ("moe.topk=1", "parallel.pipeline=3", "data.text=blank.txt", "data.text=absent"):
        assert main(["train", recipe, wrong]) == 2
assert not {"torch", "fairseq", "megatron"} & {*sys.modules}
"""
    run_python(code, cwd=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["blank.txt"]
