"""Recipes in Megatron: the published sizes, real data, `eval`, `generate` and `plan`."""

import json

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_layers.monitoring.metrics import read_metrics
from support import measuring
from support.commands import SMALL, prepared_command, refusal

# All and active parameters, as their makers' checkpoints have them.
PUBLISHED = {
    "megatron_mixtral_8x7b": (46_702_792_704, 12_879_925_248),
    "megatron_qwen3_30b_a3b": (30_532_122_624, 3_353_032_704),
    "megatron_long_context": (30_532_122_624, 3_353_032_704),
    "megatron_deepseek_16b": (16_375_728_128, 2_828_650_496),
    "megatron_deepseek_v3": (671_026_404_352, 37_552_282_624),
}


@pytest.fixture
def command(one_rank):
    def run(*words):
        ((status, said),) = one_rank.command(*words)
        assert status == 0, said
        return said

    return run


def last_json(said):
    return json.loads(said[said.index("{") :])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_has_its_published_size_and_a_shrunken_copy_trains(
    one_rank, command, tmp_path, name
):
    plan = last_json(command("plan", name, "--json"))
    assert (plan["parameters"], plan["active_parameters"]) == PUBLISHED[name]
    (own,) = [row for row in plan["layouts"] if row["in_recipe"]]
    assert own["estimated_bytes"]["memory"] < 64 * 2**30
    one_rank.run_printed(prepared_command(name, "--shrink", "train.steps=2", f"out={tmp_path}"))
    records = read_metrics(tmp_path / "metrics.jsonl")[0]
    assert [record["loss"] for record in records] == pytest.approx([6] * 2, abs=1)


@pytest.mark.parametrize(
    "recipe",
    [
        ["megatron_gpt_tiny"],
        ["megatron_gpt_tiny", "attention={mode: sliding_window, block: 16}"],
        ["megatron_deepseek_v3_tiny", "model.layers=2"],
    ],
    ids=["dense attention", "sparse attention", "latent attention"],
)
def test_eval_agrees_with_training_and_generate_with_the_text(one_rank, command, tmp_path, recipe):
    # Every sequence is the same, so the next step's loss is the held-out loss.
    line = "the quick brown fox jumps over a lazy dog, then runs far away...\n"[-64:]
    (tmp_path / "text").write_text(line * 40)
    (tmp_path / "valid").write_text(line * 5 + line[0])
    settings = [
        *recipe, "model.dim=32", "moe.hidden_dim=8", "train.steps=41", "train.lr=0.02",
        "train.micro_batch=1", "train.micro_batches=1",
        f"data.text={tmp_path}/text", f"data.valid={tmp_path}/valid", f"out={tmp_path}/run",
        "train.tensorboard=true",
    ]  # fmt: skip
    one_rank.run_printed(prepared_command(*settings, "train.stop_after=40"))
    found = last_json(command("eval", tmp_path / "run", "--json"))
    said = command(
        "generate", tmp_path / "run", "--prompt", line[:9], "--temperature=0", "--max-tokens=20"
    )
    assert said.endswith(line[:29] + "\n")
    in_bf16 = last_json(command("eval", tmp_path / "run", "--json", "--precision=bf16"))["loss"]
    assert 0 < abs(in_bf16 - found["loss"]) < 0.05 * found["loss"]
    one_rank.run_printed(prepared_command(*settings))
    records = read_metrics(tmp_path / "run/metrics.jsonl")[0]
    assert (found["step"], found["tokens"]) == (40, 5 * 64)
    assert found["loss"] == pytest.approx(records[-1]["loss"], rel=1e-4)
    logged = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("moe/loss")
    assert [event.value for event in logged] == pytest.approx([one["loss"] for one in records])


def test_megatrons_own_data_is_used_where_it_lies(one_rank, command, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    (tmp_path / "bin").mkdir()
    builder = IndexedDatasetBuilder(f"{tmp_path}/bin/own.bin", np.int32)
    for document in range(40):  # the last two are held out, and unlike the rest
        builder.add_document(np.full(100, 7 if document < 38 else 70_000), [100])
    builder.finalize(f"{tmp_path}/bin/own.idx")
    settings = ["megatron_gpt_tiny", *SMALL, f"data.binarized={tmp_path}/bin/own"]
    settings += ["train.micro_batch=1", f"out={tmp_path}/run"]
    assert "set data.tokenizer or model.vocab_size" in refusal("train", *settings)
    # Training would refuse a token beyond the vocabulary, so it never meets those two.
    whole_epoch = ["model.vocab_size=100", "train.steps=16", "train.lr=0.03"]
    one_rank.run_printed(prepared_command(*settings, *whole_epoch))
    assert sorted(file.name for file in (tmp_path / "bin").iterdir()) == ["own.bin", "own.idx"]
    said = command("generate", tmp_path / "run", "--prompt=7", "--temperature=0", "--max-tokens=2")
    assert said.endswith("7 7 7\n")
    ((status, said),) = one_rank.command("eval", tmp_path / "run")
    assert (status, "holds the token 70000" in said) == (2, True)


@pytest.mark.parametrize(
    "settings",
    [
        "megatron_gpt_tiny parallel.expert=2 train.shard_optimizer=true train.precision=bf16",
        "megatron_gpt_sparse_tiny parallel.tensor=2 model.moe_every=2 model.activation=swiglu",
        "megatron_gpt_tiny parallel.pipeline=2 model.layers=4",
    ],
)
def test_the_plan_is_near_what_a_step_holds_and_sends(two_ranks, command, tmp_path, settings):
    words = [*settings.split(), f"out={tmp_path}"]
    flags = prepared_command(*words).partition("moe_megatron.pretrain ")[2].replace("'", "")
    measuring.assert_near_the_plan(two_ranks.measure(flags), command("plan", *words, "--json"))
