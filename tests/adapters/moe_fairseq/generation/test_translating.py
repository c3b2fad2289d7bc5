"""Many languages in fairseq: validation, `eval`, `generate`, the report, and split experts."""

import json
import shutil

import pytest
import sacrebleu
import torch

from moe_layers import inspect_checkpoint
from moe_layers.monitoring.metrics import read_metrics
from moe_recipes.data import samples
from moe_recipes.report.finding import find_metrics
from support import fairseq_cases, fairseq_runs
from support import translation_cases as cases
from support.commands import command, prepared_command, refusal
from support.processes import run

pytestmark = pytest.mark.timeout(300)

PAIRS = ["en-de", "de-en", "en-fr", "fr-de"]
HELD_OUT = slice(-30, None)
NAME = 'a run\'s é "data"'


def settings(folder, *more):
    return [
        "fairseq_multilingual_tiny", f"data.languages.pairs={','.join(PAIRS)}",
        f"data.languages.files={folder}/train.{{language}}",
        f"data.languages.valid={folder}/valid.{{language}}", "data.train_tokenizer=330", *more,
    ]  # fmt: skip


def sentences(language):
    """Of one to four words, so that the beams of two batches end at different times."""
    pairs = enumerate(samples.pairs(language, language))
    return [" ".join(text.split()[: at % 4 + 1]) for at, (text, _) in pairs][:800]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    for language in samples.DIGITS:
        lines = [f"{line}\n" for line in sentences(language)]
        (folder / f"train.{language}").write_text("".join(lines[: HELD_OUT.start]))
        (folder / f"valid.{language}").write_text("".join(lines[HELD_OUT]))
    steps = ["train.steps=90", "train.warmup_steps=20", "train.save_every=45"]
    cases.train(prepared_command(*settings(folder, *steps, f"out={folder / NAME}")))
    return folder / NAME


def validations(out):
    return read_metrics(out / "metrics.valid.jsonl")[0]


def test_validation_and_eval_give_sacrebleus_scores_for_each_pair(out):
    found, logged = json.loads(command("eval", out, "--json")), validations(out)[-1]
    assert [*found["pairs"]] == [*logged["pairs"]] == PAIRS
    for pair, scores in found["pairs"].items():
        written = (out / f"translations/{pair}.hypotheses").read_text().splitlines()
        wanted = [sentences(pair[-2:])[HELD_OUT]]
        assert scores["bleu"] == sacrebleu.corpus_bleu(written, wanted).score > 30
        assert scores["chrf"] == sacrebleu.corpus_chrf(written, wanted).score
        assert logged["pairs"][pair]["bleu"] == round(scores["bleu"], 2)
        assert logged["pairs"][pair]["loss"] == pytest.approx(scores["loss"], abs=2e-5)
    assert logged["bleu"] == round(sum(one["bleu"] for one in found["pairs"].values()) / 4, 2)


def test_the_best_checkpoint_is_that_of_the_highest_bleu(out, tmp_path):
    best = max(validations(out), key=lambda record: (record["bleu"], record["step"]))
    shutil.copytree(out, moved := tmp_path / "moved")
    # A step at this rate undoes the training.
    ruin = ["train.steps=90", "train.warmup_steps=20", "host_args=--max-update 91 --lr 1"]
    ruin[-1] += " --total-num-update 999"
    cases.train(prepared_command(*settings(out.parent, *ruin, f"out={moved}")))
    assert [record["step"] for record in validations(moved)] == [45, 90, 91]
    assert validations(moved)[-1]["bleu"] < best["bleu"]
    assert f"step {best['step']}: " in (said := command("eval", moved, "--best"))
    assert f"BLEU {best['bleu']:.2f}, chrF" in said


def test_generate_takes_the_languages(out, capsys):
    def said(*flags):
        return command("generate", out, "--prompt", "one two", *flags).strip()

    assert said("--target-lang", "fr") == "un deux"
    assert said("--from", "en", "--to", "de") == "eins zwei"
    assert "zero-shot" not in capsys.readouterr().err
    said("--from", "de", "--to", "fr")
    assert "de-fr was not trained" in capsys.readouterr().err
    for flags, message in (
        ([], "--target-lang is missing: use one of de, en, fr"),
        (["--to", "de"], "--source-lang is missing"),
        (["--to", "es"], "es was not trained"),
        (["--to", "en", "--from", "en"], "are both en"),
    ):
        assert message in refusal("generate", out, "--prompt", "one", *flags)
    assert "use at most 14" in refusal("generate", out, "--prompt", "one " * 14 + "one", "--to=fr")


def test_the_experts_of_each_language_are_counted_and_reported(out):
    (model,), _, task = cases.checkpoint_utils.load_model_ensemble_and_task(
        [str(out / "checkpoints/checkpoint_last.pt")]
    )
    task.load_dataset("valid")
    expected, chosen = [{}, {}], []
    for stack in (model.eval().encoder, model.decoder):
        stack.layers[1].moe_layer.register_forward_hook(lambda *call: chosen.append(call[2].route))
    for pair, dataset in zip(PAIRS, task.dataset("valid").datasets, strict=True):
        model(**dataset.collater([dataset[at] for at in range(len(dataset))])["net_input"])
        for loads, language, route in zip(expected, pair.split("-"), chosen[-2:], strict=True):
            loads[language] = loads.get(language, 0) + route.experts.flatten().bincount(minlength=5)
    expected = [{name: load[:4].tolist() for name, load in one.items()} for one in expected]
    assert validations(out)[-1]["tokens_per_expert"] == expected

    command("report", out)
    page = (out / "report.html").read_text()
    encoder, decoder = page.partition("Experts by language")[2].split("</figure>")[:2]
    assert "encoder.layers.1" in encoder and "decoder.layers.1" in decoder
    french = expected[1]["fr"]
    busiest = f"#{french.index(max(french))}&nbsp;{100 * max(french) / sum(french):.0f}%"
    assert busiest in decoder.partition("<td>fr</td>")[2]


def test_pairs_are_drawn_by_temperature_and_a_resume_draws_the_same(tmp_path):
    for pair, count in (("en-de", 64), ("en-fr", 8)):
        for language in pair.split("-"):
            (tmp_path / f"{pair}.{language}").write_text("\n".join(sentences(language)[:count]))
    keys = [
        "fairseq_multilingual_tiny", "data.languages.pairs=en-de,en-fr", "train.steps=7",
        f"data.languages.files={tmp_path}/{{pair}}.{{language}}", "data.languages.temperature=3",
        "train.warmup_steps=1", "train.max_tokens=256", "model.dim=16", "data.train_tokenizer=null",
        "data.sequence_length=32",
    ]  # fmt: skip
    whole, parts = (prepared_command(*keys, f"out={tmp_path / name}") for name in "ab")
    cases.train(f"{whole} --disable-validation")
    (tmp_path / "b/stop").touch()
    cases.train(parts)
    assert not validations(tmp_path / "b")  # a stop does not wait for a beam search
    (tmp_path / "b/stop").unlink()
    cases.train(f"{parts} --disable-validation")
    found, expected = (read_metrics(tmp_path / name / "metrics.jsonl")[0] for name in "ba")
    assert found == expected and len(found) == 7

    path = str(tmp_path / "a/checkpoints/checkpoint_last.pt")
    task = cases.checkpoint_utils.load_model_ensemble_and_task([path])[2]
    task.load_dataset("train")
    drawn = [task.dataset("train")[at][1] for at in range(len(task.dataset("train")))]
    french = sum(task.target_dictionary[one["target"][0]] == "__fr__" for one in drawn)
    weights = 60 ** (1 / 3), 7 ** (1 / 3)  # the rest is held out
    assert french == pytest.approx(len(drawn) * weights[1] / sum(weights), abs=1)


@pytest.mark.parametrize("split", ["parallel.expert=2", "parallel.tensor=2"])
def test_token_batches_and_bleu_are_those_of_one_process(out, two_ranks, tmp_path, split):
    """Each pair's held-out batches are uneven, and one rank's last is a dummy."""
    shared = ["train.steps=2", "train.warmup_steps=0", "train.lr=1e-5", "train.max_tokens=96"]
    shared += [f"train.init_from={out}/checkpoints/checkpoint_last.pt"]
    shared += ["host_args=--max-tokens-valid 64 --lang-pairs en-de,de-en,fr-de"]
    alone, parallel = out.parent / "alone", tmp_path
    if not alone.exists():
        cases.train(prepared_command(*settings(out.parent, *shared, f"out={alone}")))
    printed = prepared_command(*settings(out.parent, *shared, split, f"out={parallel}"))
    two_ranks.of(cases.__name__).train(printed)
    found, expected = (read_metrics(run / "metrics.jsonl")[0] for run in (parallel, alone))
    for ours, theirs in zip(found, expected, strict=True):
        assert 96 < ours["tokens"] == theirs["tokens"] <= 2 * 96
        assert ours["tokens_per_expert"] == theirs["tokens_per_expert"]
        for key in ("loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=2e-5)
    (found,), (expected,) = validations(parallel), validations(alone)
    assert found["tokens_per_expert"] == expected["tokens_per_expert"]
    assert found["bleu"] == expected["bleu"] > 30
    for pair, scores in expected["pairs"].items():
        assert found["pairs"][pair] == pytest.approx(scores, rel=2e-5)


def test_the_stock_translation_task_gives_bleu_with_split_experts(data, two_ranks, tmp_path):
    flags = f"{fairseq_runs.TRANSLATION} --max-update 2 --no-save --eval-bleu --batch-size-valid 2"
    flags += (
        ' --best-checkpoint-metric bleu --eval-bleu-args {"beam":2,"max_len_a":1,"max_len_b":0}'
    )
    flags += " --lr 0"
    (expected,) = fairseq_cases.train(data, flags, tmp_path / "one")["valid"]
    found = two_ranks.train(data, f"{flags} --moe-expert-parallel-size 2", tmp_path / "two")
    assert [rank["valid"] for rank in found] == [[expected]] * 2
    assert expected > 0


@pytest.mark.parametrize(
    "orders", [([0, 1, 2, 1, 2, 1, 2], [0, 1, 2]), ([2, 0, 2], [1]), ([], [0])]
)
def test_ranks_may_call_different_layers(two_ranks, orders):
    errors = two_ranks.of(cases.__name__).call_unevenly(orders)
    assert [*map(len, errors)] == [*map(len, orders)]
    assert max(errors[0] + errors[1]) < 2e-5


def generating(out, checkpoint="checkpoints/checkpoint_last.pt"):
    data = str(out / "data")
    return [
        data, "--user-dir", str(fairseq_runs.USER_DIR), "--path", str(out / checkpoint), "--cpu",
        "--task", "translation_multi_simple_epoch", "--lang-pairs", "en-fr", "--langs", "de,en,fr",
        "--fixed-dictionary", f"{data}/dict.txt", "-s", "en", "-t", "fr", "--encoder-langtok",
        "src", "--decoder-langtok", "--gen-subset", "valid", "--batch-size", "7", "--beam", "4",
        "--required-batch-size-multiple", "1", "--num-workers", "0", "--scoring", "sacrebleu",
        "--tokenizer", "moe_token_numbers", "--moe-tokenizer-dir", data,
    ]  # fmt: skip


@pytest.fixture(scope="module")
def alone(out):
    return cases.generate(generating(out), out.parent / "generated")


def assert_same_results(found, expected):
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], abs=2e-5)


def test_fairseq_generate_under_torchrun_prints_what_one_process_does(out, alone):
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    words = ["--no-python", "fairseq-generate", *generating(out), "--moe-expert-parallel-size=2"]
    printed = run(*launcher, *words, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert_same_results(cases.results_in(printed), alone["results"])
    assert f"BLEU = {validations(out)[-1]['pairs']['en-fr']['bleu']:.2f} " in printed


@pytest.mark.parametrize(
    ("flags", "experts", "searches"),
    [
        (["--model-overrides", "{'moe_expert_parallel_size': 2}"], 2, [3, 2]),
        (["--moe-tensor-parallel-size", "2"], 4, [5, 5]),
    ],
)
def test_a_rank_holds_its_experts_and_searches_its_batches(
    out, alone, two_ranks, tmp_path, flags, experts, searches
):
    found = two_ranks.of(cases.__name__).generate([*generating(out), *flags], tmp_path)
    assert [(rank["experts"], rank["searches"], rank["mapped"]) for rank in found] == [
        (experts, count, True) for count in searches
    ]
    assert_same_results(found[0]["results"], alone["results"])


def test_each_patch_of_generation_is_needed(out, two_ranks, tmp_path):
    words = [*generating(out), "--moe-expert-parallel-size", "2"]
    generate = two_ranks.of(cases.__name__).generate
    found = generate(words, tmp_path, skipping="mapped_checkpoints,shared_batches")
    assert [(rank["searches"], rank["mapped"]) for rank in found] == [(5, False)] * 2
    skipping = {"MOE_LAYERS_SKIP_PATCHES": "split_generation"}
    said = run("fairseq-generate", *words, env=skipping, check=False).stdout
    assert "unrecognized arguments: --moe-expert-parallel-size" in said
    with pytest.raises(ValueError, match="need several ranks: start the command with `torchrun"):
        cases.generate(words, tmp_path)


def test_the_mean_of_checkpoints_translates_with_split_experts(out, two_ranks, tmp_path):
    saved = [out / f"checkpoints/checkpoint_{name}.pt" for name in ("last", "best")]
    command("average", *saved, "-o", tmp_path / "mean.pt")
    words = generating(out, tmp_path / "mean.pt")
    expected = cases.generate(words, tmp_path / "one")["results"]
    words += ["--moe-expert-parallel-size", "2"]
    found = two_ranks.of(cases.__name__).generate(words, tmp_path / "two")
    assert_same_results(found[0]["results"], expected)
    assert ("D-1", sentences("fr")[HELD_OUT][1]) in expected[0]


def test_report_and_inspect_take_a_plain_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"{fairseq_runs.TRANSLATION} --max-update 2 --disable-validation"
    fairseq_runs.train(data, f"{flags} --moe-metrics-file logs/steps.log", "saved", metrics=False)
    monkeypatch.chdir(data)
    for path in ("logs/steps.log", "saved/checkpoint_last.pt"):
        assert find_metrics(tmp_path / path) == tmp_path / "logs/steps.log"
    command("report", tmp_path / "saved")
    assert "MoE layer 2: decoder.layers.1" in (tmp_path / "saved/report.html").read_text()
    last = read_metrics(tmp_path / "logs/steps.log")[0][-1]
    said = command("inspect", tmp_path / "saved", "--norms")
    assert f"-> {last['loss']:.3f} at step 2" in said

    experts = fairseq_runs.load(tmp_path / "saved/checkpoint_last.pt", data).decoder.layers[1]
    parts = [one.detach().double().flatten(1) for one in experts.moe_layer.experts.parameters()]
    expected = torch.cat(parts, 1).norm(dim=1).tolist()
    norms = inspect_checkpoint(tmp_path / "saved", norms=True).expert_norms
    assert norms["decoder.layers.1.moe_layer"] == pytest.approx(expected, rel=1e-12)
    assert f"{expected[3]:#.4g}" in said.partition("experts of decoder.layers.1")[2]
