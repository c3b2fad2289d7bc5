"""The recipe keys for pre-training, in fairseq."""

import json
import logging
import math
import random
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
import wandb
from fairseq import optim, options
from fairseq.optim import lr_scheduler
from fairseq_cli import preprocess

from moe_fairseq.recipe import FairseqHost, translating
from moe_layers.monitoring.metrics import read_metrics, timing_file
from moe_layers.training.blend import BlendOrder
from moe_recipes.hosts import Scored
from moe_recipes.recipe.loading import load
from support import fairseq_runs, wandb_files
from support.commands import SMALL, command, prepared_command, refusal
from support.fairseq_cases import full_disk, run_printed

LENGTH, LR, WARMUP = 16, 0.03, 2
LM = [
    "fairseq_lm_tiny", *SMALL, "model.layers=1", "train.steps=10", f"train.lr={LR}",
    f"data.sequence_length={LENGTH}", "train.micro_batch=2", "train.micro_batches=2",
]  # fmt: skip
VALIDATED = ["train.eval_every=4", "train.keep_checkpoints=2", "train.save_every=3"]


def train(*words):
    return run_printed(prepared_command(*words))


def lines(out):
    return read_metrics(out / "metrics.jsonl")[0]


def losses(out):
    return {one["step"]: one["valid_loss"] for one in lines(out) if "valid_loss" in one}


def kept(out):
    return sorted(int(x.stem.split("_")[2]) for x in out.glob("checkpoints/checkpoint_*_*.pt"))


def rate(schedule, t, steps, final, decay=None):
    done = (t - WARMUP) / (steps - WARMUP)
    if t < WARMUP:
        return LR * t / WARMUP
    return {
        "linear": LR + (final - LR) * done,
        "cosine": final + (LR - final) * (1 + math.cos(math.pi * done)) / 2,
        "wsd": LR + (final - LR) * max(0, 1 - (steps - t) / (decay or 1)),
        "inverse_sqrt": max(final, LR * math.sqrt(WARMUP / t)),
        "constant": LR,
    }[schedule]


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """The held-out text has other letters, so its loss rises and the best save is the first."""
    folder, pick, corpora = tmp_path_factory.mktemp("blend"), random.Random(0), {}

    def write(name, letters, count):
        texts = ("".join(pick.choices(letters, k=pick.randint(5, 13))) for _ in range(count))
        (path := folder / f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )
        return str(path)

    for name, letters, weight, count in (("web", "abcdef", 3, 15), ("books", "uvwxyz", 1, 90)):
        valid = write(f"{name}_valid", letters.upper(), 8 + weight)
        corpora[name] = {"text": write(name, letters, count), "valid": valid, "weight": weight}
    words = [
        *LM, f"data.blend={json.dumps(corpora)}", "data.mask_documents=true",
        "train.schedule=cosine", "train.adam_beta2=0.9", "moe.routing.balancing_bias=true",
    ]  # fmt: skip
    out = folder / "whole"
    targets = train(*words, *VALIDATED, f"out={out}")
    return SimpleNamespace(words=words, out=out, targets=targets)


def test_valid_loss_is_on_the_lines_that_are_due_and_is_that_of_eval(blend):
    assert [*losses(blend.out)] == [0, 3, 4, 6, 8, 9, 10]
    first, *_, last = lines(blend.out)
    assert first.keys() == {"step", "valid_loss", "valid_losses"}
    web, books = last["valid_losses"]["web"], last["valid_losses"]["books"]
    assert last["valid_loss"] == pytest.approx(0.75 * web + 0.25 * books, rel=1e-12)
    found = json.loads(command("eval", blend.out, "--json"))
    assert found["loss"] == pytest.approx(last["valid_loss"], rel=1e-6)
    expected = [rate("cosine", t, 10, LR / 10) for t in range(10)]
    assert [one["lr"] for one in lines(blend.out)[1:]] == pytest.approx(expected)


def test_the_last_two_and_the_best_are_kept(blend):
    assert kept(blend.out) == [9, 10]
    best = min((3, 6, 9, 10), key=losses(blend.out).get)
    assert best < 9
    found = json.loads(command("eval", blend.out, "--best", "--json"))
    assert (found["step"], found["loss"]) == (best, pytest.approx(losses(blend.out)[best]))
    saved = torch.load(blend.out / "checkpoints/checkpoint_1_10.pt", weights_only=False)
    assert tuple(saved["last_optimizer_state"]["param_groups"][0]["betas"]) == (0.9, 0.9)
    assert saved["cfg"]["model"]["document_ends"] == "4"  # byte 0, after 4 special symbols


def test_samples_follow_the_blends_order_and_each_corpus_has_its_epochs(blend):
    rows, order = torch.cat(blend.targets), BlendOrder([3, 1])
    assert rows.shape == (40, LENGTH) and (rows != 1).all()
    assert [int(row.max() - 4 >= ord("u")) for row in rows] == [order[p][0] for p in range(40)]
    web = [tuple(row.tolist()) for p, row in enumerate(rows) if order[p][0] == 0]
    recipe = load(blend.words[0], [*blend.words[1:], f"out={blend.out}"])
    size = FairseqHost().training_tokens(recipe.corpora[0].recipe) // LENGTH
    first, second = web[:size], web[size : 2 * size]
    assert len({*first}) == size > 4
    assert first != second and sorted(first) == sorted(second)


def test_validating_changes_nothing_in_training(blend, tmp_path):
    train(*blend.words, f"out={tmp_path}")
    steps = lines(blend.out)[1:]
    assert lines(tmp_path) == [{k: x[k] for k in x if "valid" not in k} for x in steps]
    assert command("generate", tmp_path, "--prompt=ab", "--max-tokens=3").startswith("ab")


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name, value in (wandb_files.OFFLINE | {"WANDB_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    yield
    wandb.teardown()


def test_a_stopped_run_resumes_to_the_same_file_and_wandb_run(blend, tmp_path, offline, caplog):
    words = [*blend.words, *VALIDATED, "train.wandb=team/tiny", f"out={(out := tmp_path / 'run')}"]
    caplog.set_level(logging.INFO)
    for more in (["train.stop_after=2"], []):
        train(*words, *more)
        wandb.finish()
        assert (out / "checkpoints/checkpoint_best.pt").exists() == (not more)
    assert (out / "metrics.jsonl").read_bytes() == (blend.out / "metrics.jsonl").read_bytes()
    assert kept(out) == [9, 10]
    assert [run[:2] for run in wandb_files.runs(out / "wandb")] == [("team", "tiny")]
    assert not (tmp_path / "wandb").exists()
    history = wandb_files.history(out / "wandb")
    assert {step: history[step]["moe/valid_loss"] for step in losses(out)} == losses(out)
    assert {"train_inner/loss", "busiest_expert/layer_1", "valid_loss/web"} <= history[10].keys()
    speed = read_metrics(timing_file(out / "metrics.jsonl"))[0][-1]
    assert f"{speed['tokens_per_second']:,.0f} tokens/s | " in caplog.text
    assert f"{speed['tflops_per_device']:.3g} model TFLOP/s" in caplog.text


def test_a_plain_command_logs_the_routing_to_fairseqs_wandb_run(data, tmp_path, offline):
    flags = f"{fairseq_runs.LM} --wandb-project tiny --max-update 2 --log-interval 1 --no-save"
    records = fairseq_runs.train(data, flags, tmp_path)
    wandb.finish()
    history = wandb_files.history(tmp_path / "wandb")
    assert [history[step]["moe/loss"] for step in (1, 2)] == [one["loss"] for one in records]
    assert {"train_inner/loss", "busiest_expert/layer_2"} <= history[1].keys()


def test_a_run_resumes_on_other_parallel_layouts(blend, tmp_path, two_ranks):
    words = [*blend.words, *VALIDATED, f"out={tmp_path}"]
    shares = two_ranks.run_printed(
        prepared_command(*words, "parallel.expert=2", "train.stop_after=5")
    )
    in_turn = [batch for step in zip(*shares, strict=True) for batch in step]
    rest = two_ranks.run_printed(prepared_command(*words, "parallel.tensor=2"))[1]
    assert torch.equal(torch.cat(in_turn + rest), torch.cat(blend.targets))
    assert losses(tmp_path) == pytest.approx(losses(blend.out), rel=1e-5)
    assert kept(tmp_path) == [9, 10]
    best = [command("eval", out, "--best", "--json") for out in (tmp_path, blend.out)]
    assert json.loads(best[0])["step"] == json.loads(best[1])["step"]


def test_nothing_is_deleted_before_the_newer_save_is_whole(blend, tmp_path):
    shutil.copytree(blend.out, out := tmp_path / "run")
    longer = prepared_command(*blend.words, *VALIDATED, "train.steps=12", f"out={out}")
    with full_disk("copy"), pytest.raises(OSError, match="the disk is full"):
        run_printed(longer)
    assert kept(out) == [9, 10, 12]
    run_printed(longer)
    assert kept(out) == [10, 12]
    expected = [rate("cosine", t, 12, LR / 10) for t in (10, 11)]
    assert [one["lr"] for one in lines(out)[11:]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "final", "decay"),
    [
        ("linear", 0.0, None), ("cosine", LR, None), ("wsd", 0.001, 4), ("constant", None, None),
        ("inverse_sqrt", None, None), ("inverse_sqrt", 0.02, None),
    ],
)  # fmt: skip
def test_each_schedule_gives_its_formula(schedule, final, decay):
    keys = {"schedule": schedule, "min_lr": final, "decay_steps": decay, "stop_after": 3}
    recipe = load(LM[0], [*LM[1:], *(f"train.{k}={v}" for k, v in keys.items() if v is not None)])
    _, data, *words = FairseqHost().command(recipe, "cpu", 260)
    cfg = fairseq_runs.configure(data, words)
    optimizer = optim.build_optimizer(cfg.optimizer, [torch.nn.Parameter(torch.zeros(1))])
    scheduler = lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, optimizer)
    expected = [rate(schedule, t, 10, final or 0, decay) for t in range(10)]
    assert [scheduler.step_update(t) for t in range(10)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "more"),
    [("translation", "moe.capacity.factor=0.5"), ("multilingual", "moe=null")],
)
def test_translation_is_validated_as_eval_does(tmp_path, name, more):
    words = [
        f"fairseq_{name}_tiny", *SMALL, more, "model.layers=2", "train.steps=3", "train.lr=0.03",
        "train.save_every=2", "train.keep_checkpoints=1", "train.schedule=wsd", f"out={tmp_path}",
    ]  # fmt: skip
    if name == "multilingual":
        words += ["data.languages.pairs=[en-de,de-en]", "train.eval_bleu=false"]
    train(*words)
    assert [*losses(tmp_path)] == [2, 3] and kept(tmp_path) == [3]
    assert [one["lr"] for one in lines(tmp_path)] == pytest.approx([0, LR / 2, LR])

    def without_search(task, model, *_):
        return Scored(*translating._loss(task, model), [([5], [5])])

    with pytest.MonkeyPatch.context() as patch:
        for function in ("_score", "_score_here"):
            patch.setattr(translating, function, without_search)
        found = json.loads(command("eval", tmp_path, "--json"))
    assert found["loss"] == pytest.approx(losses(tmp_path)[3], rel=1e-6)


def test_a_run_that_validates_by_bleu_keeps_its_best_by_bleu(data, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    flags = (
        f"{fairseq_runs.TRANSLATION} --eval-bleu --best-checkpoint-metric bleu --max-update 3 "
        '--maximize-best-checkpoint-metric --eval-bleu-args {"beam":1,"max_len_b":8} '
        "--moe-keep-checkpoints 1 --moe-total-steps 9 --save-interval-updates 2"
    )
    fairseq_runs.train(data, flags, tmp_path)
    best = torch.load(tmp_path / "checkpoint_best.pt", weights_only=False)
    assert best["optimizer_history"][-1]["num_updates"] == 2  # the stop at 3 does not compete
    assert best["extra_state"]["best"] == float(re.search(r"\| bleu ([\d.]+)", caplog.text)[1])


def test_fairseqs_own_data_is_blended_with_a_document_on_each_line(tmp_path):
    for name, seed, more in (
        ("a", 0, ""),
        ("b", 1, f"--srcdict {tmp_path}/a/dict.txt"),
        ("c", 2, ""),
    ):
        (text := tmp_path / f"{name}.txt").write_text("\n".join(fairseq_runs.sentences(20, seed)))
        flags = f"--only-source --trainpref {text} --validpref {text} --destdir {tmp_path}/{name}"
        preprocess.main(options.get_preprocessing_parser().parse_args(f"{flags} {more}".split()))

    def words(other, kind="binarized"):
        corpora = [{"binarized": f"{tmp_path}/a", "weight": 1}]
        corpora += [{kind: f"{tmp_path}/{other}", "weight": 1, "name": "other"}]
        settings = ["data.mask_documents=true", "train.steps=2", "train.eval_every=9", "moe=null"]
        return [*LM, *settings, f"data.blend={json.dumps(corpora)}", f"out={tmp_path}/run"]

    assert "a and other have different dictionaries" in refusal("train", *words("c"))
    assert "different dictionaries" in refusal("train", *words("c.txt", "text"))
    by_tokens = ["train.micro_batch=null", "train.max_tokens=64"]
    assert "train.max_tokens cannot" in refusal("train", *words("b"), *by_tokens)
    printed = shlex.split(command("train", *words("b"), "--dry-run"))
    assert printed[printed.index("--document-ends") + 1] == "2"
    train(*words("b"))
    found = json.loads(command("eval", tmp_path / "run", "--json"))
    assert found["loss"] == pytest.approx(losses(tmp_path / "run")[2], rel=1e-6)


def test_flags_that_cannot_be_honoured_are_refused(data, tmp_path):
    for flags, said in (
        ("--moe-blend a=1,b=2", "each of the 1 data folders"),
        ("--moe-blend a=1 --max-tokens 64", "--max-tokens cannot"),
        ("--moe-eval-every -1", "above 0"),
        ("--moe-keep-checkpoints 1 --keep-interval-updates 2", "--keep-interval-updates cannot"),
        (f"--moe-wandb-dir {tmp_path}", "add --wandb-project"),
    ):
        with pytest.raises(ValueError, match=said):
            fairseq_runs.train(data, f"{fairseq_runs.LM} --max-update 1 {flags}", tmp_path)
