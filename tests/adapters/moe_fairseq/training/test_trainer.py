"""fairseq's own training loop with our models."""

import shutil

import pytest
import torch

from support.fairseq_runs import DENSE_LM, LM, TRANSLATION, build, load, train
from support.processes import FIXTURES


@pytest.mark.parametrize(
    "flags", [LM, TRANSLATION, f"{LM} --bf16"], ids=["lm", "translation", "bf16"]
)
def test_a_resumed_run_repeats_the_uninterrupted_one(data, tmp_path, flags):
    flags += " --dropout 0.1 --activation-dropout 0.1"
    whole = train(data, f"{flags} --max-update 8", tmp_path / "whole")
    train(data, f"{flags} --max-update 3", tmp_path / "parts")
    assert train(data, f"{flags} --max-update 8", tmp_path / "parts") == whole
    assert [line["step"] for line in whole] == list(range(1, 9))


@pytest.mark.parametrize(
    "more",
    [
        "--store-ema --checkpoint-activations",
        "--store-ema --ema-fp32 --bf16",
        "--fp16 --fp16-init-scale 65536",
        "--memory-efficient-bf16",
        "--decoder-layerdrop 0.5 --sentence-avg",
        "--scale-attn --scale-heads --scale-resids --moe-losses-z 0.001",
        "--adaptive-softmax-cutoff 8 --criterion moe_adaptive_loss --ddp-backend legacy_ddp",
    ],
)
def test_stock_options_train_save_and_resume(data, tmp_path, more):
    train(data, f"{LM} {more} --max-update 10", tmp_path)
    losses = [line["loss"] for line in train(data, f"{LM} {more} --max-update 40", tmp_path)]
    assert len(losses) == 40
    assert sum(losses[-10:]) < sum(losses[:10])
    if "--store-ema" in more:
        state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
        key = "decoder.layers.0.moe_layer.experts.w_in"
        assert not torch.equal(state["extra_state"]["ema"][key], state["model"][key])


def test_a_stock_criterion_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match=r"--criterion cross_entropy .* use moe_cross_entropy"):
        train(data, f"{LM} --criterion cross_entropy --max-update 1", tmp_path)


def test_a_dense_model_takes_any_criterion(data, tmp_path):
    assert len(train(data, f"{DENSE_LM} --arch moe_transformer_lm --max-update 2", tmp_path)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--moe-top1-expert", "top_k is 1 here and 2 in the checkpoint"),
        ("--moe-expert-count 8", "num_experts is 8 here and 4"),
        ("--activation-fn gelu", "activation is 'gelu' here and 'relu'"),
        ("--moe-freq 2", "decoder.layers.0 is dense here and an MoE layer in the checkpoint"),
    ],
)
def test_resuming_as_another_model_is_refused_by_name(data, tmp_path, change, message):
    shutil.copy(FIXTURES / "fairseq_format_1.pt", tmp_path / "checkpoint_last.pt")
    with pytest.raises(ValueError, match=message):
        train(data, f"{LM} {change} --max-update 5", tmp_path)


def test_the_checkpoint_of_format_1_opens_and_resumes(data, tmp_path):
    expected = torch.load(FIXTURES / "fairseq_format_1_results.pt")
    _, _, batch = build(data, LM)
    model = load(FIXTURES / "fairseq_format_1.pt", data)
    torch.testing.assert_close(model(**batch["net_input"])[0], expected["logits"])
    shutil.copy(FIXTURES / "fairseq_format_1.pt", tmp_path / "checkpoint_last.pt")
    losses = [line["loss"] for line in train(data, f"{LM} --max-update 6", tmp_path)]
    assert losses == pytest.approx(expected["next_losses"], rel=1e-5)
