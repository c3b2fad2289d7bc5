"""Checkpoints pass between runs with and without Transformer Engine (TE).

TE is not installed. Its names come from Megatron's key maps, and its Adam is a stand-in.
"""

import pytest
import torch

from moe_layers import average_checkpoints
from moe_layers.checkpoint.files import distcp
from support.megatron_flags import SPEC

DENSE = "support.megatron_dense"
PLAIN = f"{SPEC} --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
LATENT = (
    f"{PLAIN} --multi-latent-attention --q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 6 "
    "--qk-pos-emb-head-dim 4 --v-head-dim 4 --qk-layernorm --moe-layer-freq [0,1]"
)


def losses(records):
    return [record["loss"] for record in records]


@pytest.mark.parametrize(
    ("flags", "fused_adam", "renamed"),
    [
        (PLAIN, True, "pre_mlp_layernorm"),
        (f"{LATENT} --mtp-num-layers 1", True, "linear_kv_up_proj.layer_norm_"),
        (f"{PLAIN} --use-distributed-optimizer", False, "pre_mlp_layernorm"),
    ],
    ids=["plain", "latent", "distributed optimizer"],
)
def test_a_run_gains_and_loses_te(megatron, tiny, tmp_path, flags, fused_adam, renamed):
    rank, saving = megatron.ranks(1), f"{tiny} {flags} --save {tmp_path}"
    (whole,) = rank.train(f"{tiny} {flags}", 6)
    (first,) = rank.train(saving, 2, save=True)
    (second,) = rank.of(DENSE).as_with_te("train", saving, 2, save=True, fused_adam=fused_adam)
    (third,) = rank.train(saving, 2)
    assert losses(first + second + third) == pytest.approx(losses(whole), abs=1e-5)
    without, with_te = (distcp.read(tmp_path / f"iter_000000{n}").tensors for n in (2, 4))
    assert any("exp_avg" in key and renamed in key for key in with_te.keys() - without.keys())


def test_flat_buckets_never_pass_between_the_two(one_rank, tiny, tmp_path):
    flags = f"{tiny} {PLAIN} --use-distributed-optimizer"
    (message,) = one_rank.of(DENSE).buckets_of_te(flags, tmp_path)
    assert "flat buckets of another --transformer-impl" in message


def test_checkpoints_of_both_kinds_are_averaged_and_the_mean_loads(one_rank, tiny, tmp_path):
    flags = f"{tiny} {LATENT}"
    one_rank.train(f"{flags} --save {tmp_path}/local", 1, save=True)
    one_rank.of(DENSE).as_with_te("train", f"{flags} --save {tmp_path}/te", 1, save=True)
    average_checkpoints([tmp_path / "local", tmp_path / "te"], tmp_path / "mean")
    tokens = torch.arange(12)[None]
    expected = one_rank.logits(f"{flags} --load {tmp_path}/local", tokens)
    loading = f"{flags} --load {tmp_path}/mean"
    for found in (
        one_rank.logits(loading, tokens),
        one_rank.of(DENSE).as_with_te("logits", loading, tokens),
    ):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
