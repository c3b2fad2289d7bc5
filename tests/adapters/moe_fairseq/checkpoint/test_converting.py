"""Checkpoints that were converted or upcycled, in fairseq's own hands."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from moe_layers import (
    average_checkpoints,
    convert_checkpoint,
    inspect_checkpoint,
    upcycle_checkpoint,
)
from support.fairseq_runs import (
    DENSE_LM,
    DENSE_TRANSLATION,
    LM,
    OWN,
    TRANSLATION,
    build,
    load,
    train,
)
from support.oracle import assert_same_bits, relative_error
from support.processes import FIXTURES

PEERS = FIXTURES / "peers"


@pytest.mark.parametrize("branch", ["moe", "nllb"])
def test_a_branchs_whole_model(data, tmp_path, branch):
    convert_checkpoint(PEERS / f"fairseq_{branch}/model.pt", tmp_path / "model.pt")
    model = load(tmp_path / "model.pt", data)
    expected = load_file(PEERS / f"fairseq_{branch}/expected.safetensors")
    source, target = expected["x"]
    found = model(source) if branch == "moe" else model(source, torch.full((3,), 9), target)
    assert relative_error(found[0], expected["y"]) < 1e-5


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("rank-0", lambda s: vars(s["cfg"]["model"]).update(moe_cmr=True), "moe_cmr=True"),
        ("shared", lambda s: s["model"].pop("decoder.layers.0.fc2.bias"), "lacks the tensor"),
        ("shared", lambda s: s["model"].update({"decoder.alibi": torch.ones(1)}), "decoder.alibi"),
        ("rank-1", lambda s: s["optimizer_history"][-1].update(num_updates=8), "different steps"),
    ],
)
def test_what_our_model_lacks_or_misses_is_named(tmp_path, file, change, message):
    folder = shutil.copytree(PEERS / "fairseq_nllb", tmp_path / "nllb")
    change(state := torch.load(path := folder / f"model-{file}.pt", weights_only=False))
    torch.save(state, path)
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(path, tmp_path / "model.pt")


def test_ours_to_one_safetensors_file_and_back(data, tmp_path):
    source = FIXTURES / "fairseq_sparse_format_1.pt"
    convert_checkpoint(source, tmp_path / "merged.safetensors")
    convert_checkpoint(tmp_path / "merged.safetensors", tmp_path / "back.pt")
    batch = build(data, LM)[2]["net_input"]
    assert torch.equal(load(tmp_path / "back.pt", data)(**batch)[0], load(source, data)(**batch)[0])
    found = inspect_checkpoint(tmp_path / "back.pt")
    assert (found.step, "--sparse-attention" in found.flags) == (3, True)
    assert "--moe-metrics-file" not in found.flags


@pytest.mark.parametrize(
    ("dense", "arch", "options"),
    [
        (DENSE_LM, "transformer_lm_gpt", {"num_experts": 4}),
        (DENSE_TRANSLATION, "transformer", {"num_experts": 8, "top_k": 4, "hidden_dim": 12}),
    ],
    ids=["copies", "slices"],
)
def test_an_upcycled_model_starts_as_the_dense_one_and_trains(data, tmp_path, dense, arch, options):
    flags = f"{dense} --criterion cross_entropy --arch {arch}"
    train(data, f"{flags} --max-update 2", tmp_path / "dense", metrics=False)
    target = tmp_path / "moe.pt"
    words = upcycle_checkpoint(tmp_path / "dense", target, options, every=2)
    batch = build(data, flags)[2]["net_input"]
    found, expected = (load(path, data) for path in (target, tmp_path / "dense/checkpoint_last.pt"))
    real = batch.get("prev_output_tokens", batch["src_tokens"]) != 1
    assert relative_error(found(**batch)[0][real], expected(**batch)[0][real]) < 1e-5
    more = f"{' '.join(words)} --finetune-from-model {target} --max-update 2"
    assert len(train(data, f"{dense} {more}", tmp_path / "moe")) == 2


@pytest.mark.parametrize(
    ("task", "own"),
    [
        (
            DENSE_TRANSLATION,
            f"{TRANSLATION} --moe-gate-loss-wt 0.01 --moe-noise-second-expert best",
        ),
        (
            DENSE_LM,
            f"{LM} --criterion moe_label_smoothed_cross_entropy --label-smoothing 0.2 "
            "--moe-gate-loss-wt 0 --moe-gate-loss-combine-method sum --decoder-learned-pos "
            "--dropout 0.3 --attention-dropout 0.2 --moe-capacity-eval-fraction 0",
        ),
    ],
    ids=["translation", "language model"],
)
def test_inspect_gives_a_runs_own_flags(data, tmp_path, task, own):
    steps = "--max-update 2 --disable-validation"
    expected = train(data, f"{own} --moe-preset fairseq {steps}", tmp_path / "own")
    flags = inspect_checkpoint(tmp_path / "own").flags
    found = train(data, f"{task} {' '.join(flags)} {steps} --no-save", tmp_path / "printed")
    for key in ("loss", "grad_norm", "tokens_per_expert"):
        assert [record[key] for record in found] == [record[key] for record in expected]
    assert convert_checkpoint(tmp_path / "own", tmp_path / "weights.pt") == flags


def test_the_mean_of_sparse_checkpoints_whose_dropout_differs_loads(data, tmp_path):
    flags = f"{TRANSLATION} --sparse-attention bigbird --moe-routing-balancing-bias true"
    flags += " --disable-validation"
    paths = [tmp_path / "first.pt", tmp_path / "last.pt"]
    for step, path in enumerate(paths, 1):
        train(data, f"{flags} --max-update {step} --activation-dropout {step // 2 / 10}", tmp_path)
        shutil.copy(tmp_path / "checkpoint_last.pt", path)
    average_checkpoints(paths[::-1], tmp_path / "mean.pt")
    first, last, mean = (load(path, data).state_dict() for path in (*paths, tmp_path / "mean.pt"))
    floats = [key for key in last if last[key].is_floating_point()]
    expected = last | {key: (first[key] + last[key]) / 2 for key in floats}
    for key in [key for key in floats if key.endswith("_float_tensor")]:  # fairseq never fills it
        del mean[key], expected[key]
    assert mean["decoder.layers.1.moe_layer.router.balancing.bias"].any()
    assert_same_bits(mean, expected)

    state = torch.load(paths[0], weights_only=False)
    state["cfg"]["model"].activation_fn = "gelu"
    torch.save(state, paths[0])
    with pytest.raises(ValueError, match="activation_fn is 'gelu' and 'relu'"):
        average_checkpoints(paths, tmp_path / "wrong.pt")


def test_a_users_own_model_is_averaged_and_keeps_its_layers_weights(data, tmp_path):
    train(data, f"{OWN} --blocks 2 --max-update 1 --disable-validation", tmp_path, metrics=False)
    saved = tmp_path / "checkpoint_last.pt"
    flags = average_checkpoints([saved] * 3, tmp_path / "mean.pt")
    assert "--moe-gate-loss-wt" not in flags
    assert_same_bits(load(tmp_path / "mean.pt", data).state_dict(), load(saved, data).state_dict())
