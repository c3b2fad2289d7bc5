"""From a dense model of transformers to a sparse MoE and back. Stock transformers is the oracle."""

import json
import math

import pytest
import transformers

from moe_layers.monitoring.metrics import read_metrics
from support.commands import command, prepared_command, refusal
from support.pretrained import perplexity, save_model

LINE = "each token goes to two of the four experts, and reads a few blocks. "
HELD_OUT = "two of the experts read each token, and a few of the blocks go to four. " * 4
INDEXER = (
    "attention={mode: topk, scorer: indexer, block: 16, num_blocks: 2, num_local_blocks: 1, "
    "num_global_blocks: 0, dense_steps: 2}"
)


@pytest.fixture
def words(tmp_path):
    (tmp_path / "text.txt").write_text(LINE * 30)
    (tmp_path / "valid.txt").write_text(HELD_OUT)
    return [
        "megatron_upcycle", f"train.init_from={tmp_path}/dense", f"out={tmp_path}/run",
        f"data.text={tmp_path}/text.txt", f"data.valid={tmp_path}/valid.txt",
        "data.sequence_length=64", "train.micro_batches=2", "train.steps=6", "train.eval_every=4",
        "train.warmup_steps=0", "train.lr=0.01",
    ]  # fmt: skip


@pytest.fixture
def in_megatron(one_rank):
    def run(*words):
        ((status, said),) = one_rank.command(*words)
        assert status == 0, said
        return json.loads(said[said.index("{") :]) if "--json" in words else said

    return run


def validated(run):
    records = read_metrics(run / "metrics.jsonl")[0]
    return {one["step"]: math.exp(one["valid_loss"]) for one in records if "valid_loss" in one}


def on_ranks(printed):
    return "python -m " + printed[printed.index("moe_megatron.pretrain") :]


@pytest.mark.parametrize("sparse", [False, True], ids=["dense attention", "indexer"])
def test_there_and_back_at_expert_2(two_ranks, in_megatron, words, tmp_path, sparse):
    dense, run, export = (tmp_path / name for name in ("dense", "run", "export"))
    save_model(dense, "llama", head_dim=16, tie_word_embeddings=True)
    words += ["parallel.expert=2", "moe.hidden_dim=6", *[INDEXER] * sparse]
    before = perplexity(dense, HELD_OUT, 64)
    two_ranks.run_printed(on_ranks(prepared_command(*words, "train.stop_after=3")))
    dense.rename(tmp_path / "moved")  # a resume does not need it
    two_ranks.run_printed(on_ranks(prepared_command(*words)))
    found = validated(run)
    assert [*found] == [0, 4, 6]
    assert found[0] == pytest.approx(before, rel=1e-5)
    assert found[6] < 0.7 * before
    assert in_megatron("eval", run, "--json")["perplexity"] == pytest.approx(found[6], rel=1e-5)

    command("convert", run, export, "--to", "transformers")
    if sparse:
        import moe_transformers  # noqa: F401
    assert perplexity(export, HELD_OUT, 64) == pytest.approx(found[6], rel=1e-5)
    assert perplexity(export, HELD_OUT, 200) < before  # longer than in training
    config = transformers.AutoConfig.from_pretrained(export)
    assert (config.model_type, config.max_position_embeddings) == ("mixtral", 16384)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (7, 8, 3)
    assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == 8
    text = ["--text", tmp_path / "valid.txt", "--sequence-length=64", "--json"]
    assert in_megatron("eval", export, *text)["perplexity"] == pytest.approx(found[6], rel=1e-5)
    greedy = ["--prompt", LINE[:40], "--temperature=0", "--max-tokens=20"]
    said = [in_megatron("generate", one, *greedy) for one in (run, export)]
    assert said[0].partition(LINE[:40])[2] == said[1].partition(LINE[:40])[2] != ""
    command("report", run)
    assert "held-out loss" in (run / "report.html").read_text().lower()


@pytest.mark.parametrize(
    "layout",
    ["parallel.tensor=2", "parallel.context=2", "parallel.pipeline=2 parallel.virtual_pipeline=2"],
)
def test_step_0_is_the_same_on_any_parallel_layout(two_ranks, words, tmp_path, layout):
    dense = save_model(tmp_path / "dense", "qwen2", num_hidden_layers=4)
    words += [*layout.split(), "train.steps=1", "model.dense_layers=1"]
    two_ranks.run_printed(on_ranks(prepared_command(*words)))
    assert validated(tmp_path / "run")[0] == pytest.approx(
        perplexity(dense, HELD_OUT, 64), rel=1e-5
    )


def test_validation_leaves_training_as_it_was(one_rank, words, tmp_path):
    save_model(tmp_path / "dense", "llama", head_dim=16)
    words += [INDEXER, "moe.routing.balancing_bias=true", "model.dropout=0.1", "train.steps=4"]
    runs = []
    for every in (1, "null"):
        out = tmp_path / f"every {every}"
        one_rank.run_printed(prepared_command(*words, f"train.eval_every={every}", f"out={out}"))
        records = [one for one in read_metrics(out / "metrics.jsonl")[0] if one["step"]]
        runs.append([one | {"valid_loss": None} for one in records])
    assert runs[0] == runs[1]


def test_any_checkpoint_and_any_text(one_rank, in_megatron, words, tmp_path):
    dense, run = save_model(tmp_path / "dense", "mistral", sliding_window=9), tmp_path / "run"
    one_rank.run_printed(prepared_command(*words, "train.save_every=4"))
    found, earlier = validated(run), run / "checkpoints/iter_0000004"
    result = in_megatron("eval", earlier, "--json")
    assert (result["step"], result["perplexity"]) == (4, pytest.approx(found[4], rel=1e-5))
    (other := tmp_path / "other.jsonl").write_text(json.dumps({"body": LINE}))
    text = ["--text", other, "--text-key=body", "--sequence-length=20", "--json"]
    command("convert", earlier, merged := tmp_path / "merged.safetensors")
    command("convert", earlier, export := tmp_path / "export", "--to=transformers")
    for model, oracle in ((dense, dense), (earlier, export), (merged, export)):
        expected = pytest.approx(perplexity(oracle, LINE, 20), rel=1e-5)
        assert in_megatron("eval", model, *text)["perplexity"] == expected
    assert not (run / "eval.json").exists()
    assert "add --text FILE" in refusal("eval", dense)
    (dense / "tokenizer.json").unlink()
    assert "add --tokenizer" in refusal("generate", dense, "--prompt=a")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers=3", "model.layers=3 contradicts the checkpoint, which has 2"),
        ("model.kv_lora_rank=8", "model.kv_lora_rank=8 contradicts the checkpoint, which has none"),
        ("moe.activation=gelu", "moe.activation=gelu contradicts"),
        ("data.tokenizer=bytes", "data.tokenizer=bytes contradicts"),
        ("data.train_tokenizer=300", "data.train_tokenizer contradicts"),
        ("host=fairseq", "host=fairseq contradicts"),
        ("moe.hidden_dim=5", "the dense width (12) must be cut into equal slices"),
        ("train.init_from=null", "train.init_from is missing"),
        ("train.init_from=/no/model", "does not exist"),
    ],
)
def test_a_key_that_contradicts_the_checkpoint_is_refused(words, tmp_path, key, message):
    save_model(tmp_path / "dense", "llama")
    assert message in refusal("prepare", *words, key)


def test_a_model_with_experts_keeps_them(words, tmp_path):
    save_model(tmp_path / "dense", "mixtral", num_local_experts=6)
    assert "moe.num_experts=4 contradicts the checkpoint, which has 6" in refusal("prepare", *words)
    assert "num_experts: 6" in command("recipes", *words, "moe=null")


def test_one_key_changes_the_checkpoints_attention_and_a_mode_replaces_it(words, tmp_path):
    save_model(tmp_path / "dense", "llama")
    config, attention = tmp_path / "dense/config.json", {"mode": "window", "size": 23}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"moe_layers_attention": attention})
    )
    changed = command("recipes", *words, "attention.first_tokens=5")
    assert "size: 23" in changed
    assert "first_tokens: 5" in changed
    assert "size: 29" in command("recipes", *words, "attention.size=29")
    assert "size: 23" not in command("recipes", *words, "attention.mode=topk")


def test_a_model_that_is_not_the_checkpoints_is_not_passed_off_as_it(words, capsys):
    assert "train.init_from cannot be used with --shrink" in refusal("train", *words, "--shrink")
    command("plan", "megatron_upcycle")
    assert "give train.init_from" in capsys.readouterr().err
