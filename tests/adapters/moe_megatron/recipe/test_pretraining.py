"""A recipe's keys for pre-training, in Megatron."""

import json
import math
import random

import onnxruntime
import pytest
import torch

from moe_layers.monitoring.metrics import read_metrics
from support import wandb_files
from support.commands import SMALL, command, prepared_command, refusal
from support.oracle import relative_error

CASES = "support.megatron_pretraining"
TINY = ["megatron_gpt_tiny", *SMALL, "train.micro_batch=2", "data.sequence_length=32"]
TOP_K = "mode: topk, block: 16, num_blocks: 2, num_local_blocks: 1, num_global_blocks: 0"
ROPE = ["model.rope_base=100", "model.kv_heads=2", "model.head_dim=16"]


def records_of(out):
    return read_metrics(out / "metrics.jsonl")[0]


def train(ranks, *words, env=None):
    ranks.of(CASES).train(prepared_command(*words), env)


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """Short documents. A corpus is known by its letters."""
    folder, draw = tmp_path_factory.mktemp("corpora"), random.Random(0)
    for name, letters, count in (("web", "abcdefgh", 400), ("code", "01234567", 24)):
        texts = ("".join(draw.choices(letters, k=draw.randint(5, 40))) for _ in range(count))
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return f"data.blend={{{folder}/web.jsonl: 3, {folder}/code.jsonl: 1}}"


@pytest.fixture(scope="module")
def everything(blend):
    return [
        *TINY, blend, "data.mask_documents=true", "train.eval_every=3", "train.save_every=2",
        "train.keep_checkpoints=2", "train.schedule=wsd", "train.decay_steps=3", "train.steps=8",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def whole(one_rank, everything, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(one_rank, *everything, f"out={out}", "train.wandb=team/moe", env=wandb_files.OFFLINE)
    return out


def test_each_corpus_has_its_share_and_its_own_epochs(one_rank, blend, tmp_path):
    printed = prepared_command(*TINY, blend, f"out={tmp_path}")
    (found,) = one_rank.of(CASES).sequences(printed, 16)
    is_code = [any(map(row.__contains__, b"01234567")) for row in found]
    assert [sum(is_code[at : at + 8]) for at in range(0, len(found), 8)] == [2] * 16
    web = [row for row, code in zip(found, is_code, strict=True) if not code]
    code = [row for row in found if row not in web]
    epoch = len({*code})
    assert len({*web}) == len(web) and epoch < len(code)
    assert len({*code[:epoch]}) == epoch
    assert code[epoch:][:8] != code[: len(code) - epoch][:8]
    first, second = tmp_path.glob("indices/*shuffle_index.npy")
    first.write_bytes(b"")  # as a kill leaves them
    second.write_bytes(second.read_bytes()[:-4])
    assert one_rank.of(CASES).sequences(printed, 16) == [found]


def test_validation_equals_eval_for_each_corpus(one_rank, whole):
    validated = {one["step"]: one for one in records_of(whole) if "valid_loss" in one}
    assert [*validated] == [0, 2, 3, 4, 6, 8]
    for one in validated.values():
        losses = one["valid_losses"]
        assert one["valid_loss"] == pytest.approx(0.75 * losses["web"] + 0.25 * losses["code"])
    ((_, said),) = one_rank.command("eval", whole, "--json")
    result = json.loads(said[said.index("{") :])
    assert result["loss"] == pytest.approx(validated[8]["valid_loss"], rel=1e-5)
    by_corpus = {name: one["loss"] for name, one in result["corpora"].items()}
    assert by_corpus == pytest.approx(validated[8]["valid_losses"], rel=1e-5)


def test_wandb_has_the_losses_the_routing_and_the_speed(whole):
    logged = wandb_files.history(whole)
    assert {run[:2] for run in wandb_files.runs(whole)} == {("team", "moe")}
    for record in records_of(whole):
        for key in {"loss", "lr", "balance_loss", "valid_loss"} & record.keys():
            assert logged[record["step"]][f"moe/{key}"] == record[key]
    last, load = logged[8], records_of(whole)[-1]["tokens_per_expert"][1]
    assert last["busiest_expert/layer_2"] == pytest.approx(max(load) * len(load) / sum(load))
    assert last["valid_loss/code"] == records_of(whole)[-1]["valid_losses"]["code"]
    assert 0 < last["moe/tflops_per_device"] < last["moe/tokens_per_second"]


def assert_same_course(out, expected):
    for found, wanted in zip(records_of(out), records_of(expected), strict=True):
        assert found.keys() == wanted.keys()
        for key in {"loss", "lr", "grad_norm", "valid_loss", "valid_losses"} & wanted.keys():
            assert found[key] == pytest.approx(wanted[key], rel=1e-4), (found["step"], key)


def test_it_all_resumes_on_other_parallel_layouts(two_ranks, everything, whole, tmp_path):
    for layout, stop in (("expert", 1), ("context", 3), ("pipeline", 5), ("tensor", 8)):
        layout = [f"parallel.{layout}=2", f"train.stop_after={stop}"]
        train(two_ranks, *everything, f"out={tmp_path}", *layout)
    assert_same_course(tmp_path, whole)


def test_the_last_and_the_best_are_kept_across_a_resume(one_rank, tmp_path):
    """The held-out text has the same letters in another order, so its loss falls and rises."""
    (tmp_path / "a.txt").write_text("abcd" * 300)
    (tmp_path / "b.txt").write_text("dcba" * 20)
    out = tmp_path / "run"
    words = [*TINY, f"out={out}", f"data.text={tmp_path}/a.txt", f"data.valid={tmp_path}/b.txt"]
    words += ["train.keep_checkpoints=2", "train.save_every=2", "train.steps=12", "train.lr=0.2"]
    for last in ([6, 7], [10, 12]):
        train(one_rank, *words, f"train.stop_after={last[1]}")
        losses = {one["step"]: one["valid_loss"] for one in records_of(out) if "valid_loss" in one}
        best = min(losses, key=losses.get)
        assert sorted(int(one.name[5:]) for one in out.glob("checkpoints/*_0*")) == [best, *last]
    assert [*losses] == [2, 4, 6, 8, 10, 12]
    ((_, said),) = one_rank.command("eval", out, "--best", "--json")
    result = json.loads(said[said.index("{") :])
    assert (result["step"], result["loss"]) == (best, pytest.approx(losses[best], rel=1e-5))


@pytest.mark.parametrize(
    ("keys", "curve"),
    [
        ("", lambda t: 1 - 0.9 * (t - 2) / 4),
        ("schedule=cosine min_lr=0.2", lambda t: 0.6 + 0.4 * math.cos(math.pi * (t - 2) / 4)),
        ("schedule=wsd min_lr=0 decay_steps=3", lambda t: min((6 - t) / 3, 1)),
        ("schedule=inverse_sqrt min_lr=0.7", lambda t: max(math.sqrt(2 / t), 0.7)),
        ("schedule=constant", lambda t: 1),
    ],
    ids=["linear", "cosine", "wsd", "inverse_sqrt", "constant"],
)
def test_the_rate_follows_the_schedule(one_rank, tmp_path, keys, curve):
    keys = [f"train.{key}" for key in f"{keys} lr=1 micro_batches=1".split()]
    train(one_rank, *TINY, *keys, f"out={tmp_path}")
    assert [one["lr"] for one in records_of(tmp_path)] == pytest.approx(
        [0, 0.5, *map(curve, range(2, 6))]
    )


def test_muon_resumes_on_other_parallel_layouts(megatron, tmp_path):
    words = [*TINY, "train.optimizer=muon", "train.adam_beta1=0.8", "train.adam_beta2=0.99"]
    words += ["model.activation=swiglu", "train.warmup_steps=0", "train.steps=5"]
    words += ["model.mtp_layers=1", "model.rope_base=100"]  # the last stage has a second embedding
    alone, split = tmp_path / "alone", tmp_path / "split"
    (found,) = megatron.ranks(1).of(CASES).optimizers(prepared_command(*words, f"out={alone}"))
    assert found.keys() == {"TensorParallelMuon", "AdamW"}
    assert found["AdamW"]["betas"] == (0.8, 0.99)
    train(megatron.ranks(1), *words, f"out={alone}")
    for layout, stop in (("expert", 1), ("tensor", 3), ("pipeline", 5)):
        layout = [f"parallel.{layout}=2", f"train.stop_after={stop}"]
        train(megatron.ranks(2), *words, f"out={split}", *layout)
    assert_same_course(split, alone)


@pytest.mark.parametrize("key", ["train.shard_optimizer=true", "train.precision=fp16"])
def test_what_megatrons_muon_lacks_is_refused(key):
    said = refusal("train", *TINY, "train.optimizer=muon", key, "--dry-run")
    assert f"muon needs {key.partition('=')[0]}" in said


MASKED = {
    "learned positions": TINY,
    "latent attention": ["megatron_deepseek_v3_tiny", *SMALL, "model.layers=2"],
    "fixed blocks": [*TINY, *ROPE, "attention={mode: bigbird, block: 16}"],
    "indexer": [*TINY, *ROPE, f"attention={{{TOP_K}, scorer: indexer}}", "train.recompute=true"],
}


@pytest.mark.parametrize("name", MASKED)
def test_a_packed_document_gives_the_logits_that_it_gives_alone(one_rank, blend, tmp_path, name):
    words = [*MASKED[name], blend, "data.mask_documents=true", "data.sequence_length=64"]
    train(one_rank, *words, "train.steps=1", "train.micro_batches=1", f"out={tmp_path}")
    cases = one_rank.of(CASES)
    ((tokens, packed, apart, cached),) = cases.packed_apart_and_cached(tmp_path, [5, 1, 50, 8])
    assert relative_error(packed, apart) < 1e-5
    assert relative_error(cached, apart[0, 8:]) < 1e-5
    if name == "learned positions":
        ((status, said),) = one_rank.command("export", tmp_path, onnx := tmp_path / "model.onnx")
        assert status == 0, said
        (logits,) = onnxruntime.InferenceSession(onnx).run(["logits"], {"tokens": tokens.numpy()})
        assert relative_error(torch.from_numpy(logits), apart) < 1e-5


def test_the_report_has_each_corpus(whole):
    command("report", whole)
    page = (whole / "report.html").read_text()
    for title in ("Held-out loss of web", "Held-out loss of code", "Learning rate", "Model TFLOP"):
        assert f'<img alt="{title}' in page
