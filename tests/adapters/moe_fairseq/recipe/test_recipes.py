"""Recipes in fairseq: the published sizes, real data, `eval`, `generate` and `plan`."""

import json
import math
import shlex

import pytest
import sentencepiece
import torch
import transformers
from fairseq import options
from fairseq.data import indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_cli import preprocess
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_fairseq.recipe import datasets
from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.data import samples
from support import fairseq_cases, fairseq_runs, measuring
from support.commands import SMALL, command, prepared_command, refusal
from support.decoding import cached_and_full
from support.oracle import relative_error


def train(*words):
    """The command that `--dry-run` prints, in this process."""
    arguments = shlex.split(prepared_command(*words))[1:]
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), arguments)
    )
    vars(fairseq_runs.checkpoint_utils.save_checkpoint).pop("best", None)
    fairseq_runs.train_cli.main(cfg)


def test_the_15b_model_has_the_size_that_its_shapes_give():
    dim, hidden, layers, experts = 768, 3072, 12, 512
    ffn, attention, norm = 2 * dim * hidden + hidden + dim, 4 * dim * (dim + 1), 2 * dim
    common = 50264 * dim + norm + layers * (attention + 2 * norm) + 6 * (ffn + experts * dim)
    plan = json.loads(command("plan", "fairseq_lm_15b", "--json"))
    assert plan["parameters"] == common + 6 * experts * ffn == pytest.approx(15e9, rel=0.03)
    assert plan["active_parameters"] == common + 6 * 2 * ffn


def test_the_translation_model_has_the_size_of_transformers_nllb():
    sizes = {"layers": 24, "ffn_dim": 8192}
    config = transformers.NllbMoeConfig(
        vocab_size=256206, d_model=2048,
        **{f"{stack}_{name}": sizes[name] for stack in ("encoder", "decoder") for name in sizes},
    )  # fmt: skip
    with torch.device("meta"):
        expected = transformers.NllbMoeForConditionalGeneration(config).num_parameters()
    plan = json.loads(command("plan", "fairseq_translation_54b", "--json"))
    assert plan["parameters"] == expected == pytest.approx(54.5e9, rel=1e-3)


@pytest.mark.parametrize(
    "name", ["fairseq_lm_15b", "fairseq_translation_54b", "fairseq_multilingual_54b"]
)
def test_a_shrunken_copy_trains(tmp_path, name):
    train(name, "--shrink", "train.steps=2", f"out={tmp_path}", "host_args=--disable-validation")
    records = read_metrics(tmp_path / "metrics.jsonl")[0]
    assert [record["loss"] for record in records] == pytest.approx([6.2] * 2, abs=1)


def test_eval_agrees_with_fairseq_and_generate_with_the_text(tmp_path):
    (text := tmp_path / "text").write_text("the quick brown fox jumps over a lazy dog. " * 99)
    lines = iter(samples.text()[:30_000].splitlines() + [text.read_text()[:43]] * 99)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "pieces", vocab_size=300, minloglevel=2
    )
    out = tmp_path / "run"
    train(
        "fairseq_lm_tiny", "model.dim=32", "moe.hidden_dim=8", "train.steps=40", "train.lr=0.02",
        "train.micro_batches=1", "moe.losses.balance=0", "train.tensorboard=true",
        f"data.text={text}", f"data.tokenizer={tmp_path}/pieces.model", f"out={out}",
    )  # fmt: skip
    (tmp_path / "pieces.model").unlink()  # the run has its own copy
    saved = torch.load(out / "checkpoints/checkpoint_last.pt", weights_only=False)
    found = json.loads(command("eval", out, "--json"))
    assert found["loss"] / math.log(2) == pytest.approx(saved["extra_state"]["val_loss"], abs=1e-3)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    said = command("generate", out, "--prompt", "the quick brown", "--temperature=0")
    assert said.startswith("the quick brown fox jumps over a lazy dog. the")
    hot = ("generate", out, "--prompt", "a", "--temperature=5", "--max-tokens=20")
    assert command(*hot) == command(*hot) != command(*hot, "--seed=2")

    records = read_metrics(out / "metrics.jsonl")[0]
    logged = EventAccumulator(str(out / "tensorboard/moe")).Reload()
    for key in ("loss", "balance_loss", "dropped"):
        values = [event.value for event in logged.Scalars(f"moe/{key}")]
        assert values == pytest.approx([record[key] for record in records])
    assert {"moe/tokens_per_second", "busiest_expert/layer_2"} <= {*logged.Tags()["scalars"]}


def test_the_tiny_translation_recipe_is_scored_by_fairseq_generate(tmp_path):
    shorter = ["train.steps=130", "train.micro_batches=1", "data.sequence_length=32"]
    train("fairseq_translation_tiny", *shorter, f"out={tmp_path}")
    assert json.loads(command("eval", tmp_path, "--json"))["bleu"] > 5
    assert "BLEU4" in (tmp_path / "translations/generate-valid.txt").read_text()
    said = command("generate", tmp_path, "--prompt", "seven one two two")
    assert {*said.split()} & {"sieben", "eins", "zwei"}
    assert "for language models" in refusal("generate", tmp_path, "--prompt=a", "--seed=1")


@pytest.mark.parametrize("vocab_size", [260, 70_000])
def test_the_files_are_those_of_fairseqs_own_builder(tmp_path, vocab_size):
    pairs = [([at % 200] * (at % 7), [vocab_size - 5]) for at in range(17_000)]
    datasets.write_pairs(pairs, tmp_path / "ours", vocab_size)
    for side, language in enumerate(("src", "tgt")):
        builder = indexed_dataset.make_builder(f"{tmp_path}/own.bin", "mmap", vocab_size)
        for pair in pairs:
            builder.add_item(torch.tensor([*(token + 4 for token in pair[side]), 2]))
        builder.finalize(f"{tmp_path}/own.idx")
        for end in ("bin", "idx"):
            ours = tmp_path / f"ours.src-tgt.{language}.{end}"
            assert ours.read_bytes() == (tmp_path / f"own.{end}").read_bytes()


def test_fairseqs_own_data_is_used_where_it_lies(tmp_path):
    (text := tmp_path / "text").write_text("\n".join(fairseq_runs.sentences(200, 0)))
    flags = f"--only-source --trainpref {text} --validpref {text} --destdir {tmp_path}/bin"
    preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))
    settings = ["fairseq_lm_tiny", *SMALL, f"data.binarized={tmp_path}/bin", f"out={tmp_path}/run"]
    train(*settings)
    assert not list((tmp_path / "run/data").glob("*.bin"))
    assert json.loads(command("eval", tmp_path / "run", "--json"))["perplexity"] < 24
    assert command("generate", tmp_path / "run", "--prompt", "a b").startswith("a b ")
    assert "'z' is no symbol" in refusal("generate", tmp_path / "run", "--prompt", "z")
    (tmp_path / "bin").rename(tmp_path / "moved")
    assert "has gone" in refusal("eval", tmp_path / "run")
    assert "has gone" in refusal("generate", tmp_path / "run", "--prompt", "a")
    command("prepare", *(settings := [*settings, f"data.binarized={tmp_path}/moved"]))
    assert json.loads(command("eval", tmp_path / "run", "--json"))["perplexity"] < 24
    with (tmp_path / "moved/train.bin").open("r+b") as file:
        file.write(b"\x09\x00\x09\x00\x09\x00")
    assert "has changed" in refusal("eval", tmp_path / "run")
    assert "the corpus or data.tokenizer differs" in refusal("train", *settings, "train.steps=9")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "fairseq_lm_sparse_tiny train.precision=bf16"),
        (2, "fairseq_lm_tiny parallel.expert=2"),
        (2, "fairseq_lm_tiny parallel.tensor=2 model.moe_every=2"),
    ],
)
def test_the_plan_is_near_what_a_step_holds_and_sends(tmp_path, two_ranks, ranks, settings):
    words = [*settings.split(), "train.steps=1", "train.warmup_steps=0", f"out={tmp_path}"]
    printed = prepared_command(*words)
    found = two_ranks.measure(printed) if ranks == 2 else [fairseq_cases.measure(printed)]
    measuring.assert_near_the_plan(found, command("plan", *words, "--json"))


@pytest.mark.parametrize("recipe", ["fairseq_lm_tiny", "fairseq_lm_indexer_tiny"])
def test_the_kv_cache_gives_the_logits_of_the_full_pass(tmp_path, recipe):
    fewer = ["attention.num_blocks=3", "attention.dense_steps=null"] * ("indexer" in recipe)
    train(recipe, *SMALL, *fewer, "train.steps=1", "data.sequence_length=64", f"out={tmp_path}")
    assert relative_error(*cached_and_full(tmp_path, 64)) < 1e-5


def test_eval_and_generate_take_a_checkpoint_alone_and_any_text(tmp_path):
    (text := tmp_path / "text").write_text("the quick brown fox jumps over a lazy dog. " * 9)
    out, alone = tmp_path / "run", tmp_path / "alone.pt"
    train("fairseq_lm_tiny", *SMALL, "train.steps=1", f"data.valid={text}", f"out={out}")
    expected = json.loads(command("eval", out, "--json"))
    assert json.loads(command("eval", out, "--text", text, "--json")) == expected
    alone.write_bytes((out / "checkpoints/checkpoint_last.pt").read_bytes())
    assert "add --tokenizer" in refusal("eval", alone, "--text", text)
    flags = [alone, "--tokenizer=bytes", "--data", out / "data"]
    found = json.loads(command("eval", *flags, "--text", text, "--sequence-length=64", "--json"))
    assert found == pytest.approx(expected, rel=1e-5)
    prompt = ["--prompt=the", "--max-tokens=5"]
    assert command("generate", *flags, *prompt) == command("generate", out, *prompt)
