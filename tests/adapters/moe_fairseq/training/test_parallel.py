"""fairseq's own training loop on several ranks, beside one process."""

import sys

import pytest
import torch

from moe_fairseq.model.architectures import moe_layers_of
from moe_layers.monitoring.gradient_dump import largest_differences
from support import fairseq_cases
from support.fairseq_runs import LM, TRANSLATION, build, load
from support.layouts import LAYOUTS, on_every_layout, share
from support.oracle import assert_same_bits
from support.processes import run

# 23 batches, so with 4 in a step the sixth step is uneven. SGD would show a wrong scale.
SGD = (
    "--optimizer sgd --momentum 0.9 --lr 0.05 --clip-norm 0.5 --moe-losses-z 0.01 "
    "--activation-fn gelu"
)


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    runs = {}

    def train(flags):
        if flags not in runs:
            out = tmp_path_factory.mktemp("alone")
            runs[flags] = fairseq_cases.train(data, f"{flags} --update-freq 4", out) | {"out": out}
        return runs[flags]

    return train


def on_layout(ranks, data, flags, out, size, expert, tensor, **options):
    sizes = f"--moe-expert-parallel-size {expert} --moe-tensor-parallel-size {tensor}"
    return ranks[size].train(
        data, f"{flags} {sizes} --update-freq {4 * tensor // size}", out, **options
    )


def losses(result):
    return [line["loss"] for line in result["metrics"]]


def assert_replicas_equal(found, shards):
    for rank, result in enumerate(found):
        replica, first = found[rank % shards]["weights"], found[0]["weights"]
        assert_same_bits(
            result["weights"], {k: (replica if "experts." in k else first)[k] for k in first}
        )
        assert result["norms"] == found[0]["norms"]


def check(ranks, alone, data, out, flags, size, expert, tensor):
    flags += f" {SGD} --max-update 10"
    expected, found = alone(flags), on_layout(ranks, data, flags, out, size, expert, tensor)
    for step in range(1, 11):
        errors = largest_differences(out / "gradients", expected["out"] / "gradients", step)
        assert {"experts", "router"} <= errors.keys()
        assert max(errors.values()) <= 2e-5, (step, errors)
    assert found[0]["norms"] == pytest.approx(expected["norms"], rel=2e-5)
    assert max(expected["norms"]) > 0.5, "clipping took effect"
    assert losses(found[0]) == pytest.approx(losses(expected), rel=2e-5)
    for key in ("tokens", "tokens_per_expert"):
        assert [line[key] for line in found[0]["metrics"]] == [
            line[key] for line in expected["metrics"]
        ]
    assert found[0]["valid"] == pytest.approx(expected["valid"], abs=1.1e-3)  # logged to 3 places
    assert_replicas_equal(found, expert * tensor)
    return found


@on_every_layout
@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_a_language_model_equals_one_process(
    ranks, alone, data, tmp_path, backend, size, expert, tensor
):
    check(ranks, alone, data, tmp_path, f"{LM} --ddp-backend {backend}", size, expert, tensor)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ("data 2", "--ddp-backend pytorch_ddp"),
        ("expert 2 x tensor 2", "--ddp-backend legacy_ddp --checkpoint-activations"),
    ],
)
def test_the_balancing_bias_and_shared_experts_equal_one_process(
    ranks, alone, data, tmp_path, layout, more
):
    """The sixth step has a dummy batch, which must not move the bias."""
    routing = "--moe-preset deepseek_v3 --moe-top-k 2 --moe-routing-balancing-rate 0.02"
    flags = f"{LM} {routing} --moe-experts-per-layer 4,6 {more}"
    check(ranks, alone, data, tmp_path, flags, *LAYOUTS[layout])
    found, expected = (
        [layer.router.balancing.bias for layer in moe_layers_of(load(path, data))]
        for path in (
            tmp_path / "checkpoint_last.pt",
            alone(f"{flags} {SGD} --max-update 10")["out"] / "checkpoint_last.pt",
        )
    )
    assert expected[0].any()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_translation_model_with_recompute_and_chunks_equals_one_process(
    ranks, alone, data, tmp_path
):
    flags = f"{TRANSLATION} --checkpoint-activations --moe-exchange-chunks 2"
    flags += " --moe-exchange-ranks-per-node 1"
    logged = check(ranks, alone, data, tmp_path, flags, *LAYOUTS["expert 2 x tensor 2"])[0][
        "logged"
    ]
    parts = [logged[f"exchange_{way}_nodes_mb"] for way in ("within", "between")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(logged["exchange_mb"], abs=0.0015)


@pytest.mark.parametrize(
    "precision", ["--bf16", "--fp16 --fp16-init-scale 4", "--memory-efficient-bf16"]
)
@pytest.mark.parametrize("layout", ["expert 2 x tensor 2", "expert 2 with 2 replicas"])
def test_half_precision_follows_one_process(ranks, alone, data, tmp_path, precision, layout):
    flags = f"{LM} {precision} --clip-norm 0.5 --max-update 3"
    found = on_layout(ranks, data, flags, tmp_path, *LAYOUTS[layout])
    assert found[0]["norms"] == pytest.approx(alone(flags)["norms"], rel=0.02)
    assert_replicas_equal(found, LAYOUTS[layout][1] * LAYOUTS[layout][2])


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, data, tmp_path):
    flags = f"{LM} --fp16 --fp16-init-scale 4 --max-update 3"
    found = on_layout(ranks, data, flags, tmp_path, 4, 2, 1, overflow_at=2)
    assert [(result["attempts"], len(result["norms"])) for result in found] == [(4, 3)] * 4
    assert all(weight.isfinite().all() for result in found for weight in result["weights"].values())
    assert_replicas_equal(found, 2)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (f"{LM} --store-ema --moe-activation swiglu", "expert 2 x tensor 2"),
        (f"{TRANSLATION} --fp16 --fp16-init-scale 4", "expert 2 with 2 replicas"),
        (LM, "data 2"),
    ],
    ids=["lm", "translation", "data"],
)
def test_a_resumed_run_repeats_the_uninterrupted_one(ranks, data, tmp_path, flags, layout):
    flags += " --ddp-backend legacy_ddp"

    def train(steps, out):
        return on_layout(
            ranks,
            data,
            f"{flags} --dropout 0.1 --max-update {steps}",
            tmp_path / out,
            *LAYOUTS[layout],
        )

    whole, _, resumed = train(8, "whole"), train(3, "parts"), train(8, "parts")
    assert resumed[0]["metrics"] == whole[0]["metrics"]
    for found, expected in zip(resumed, whole, strict=True):
        assert_same_bits(found["weights"], expected["weights"])
    assert {path.name for path in (tmp_path / "parts").glob("*.pt")} == {
        "checkpoint_best.pt",
        "checkpoint_last.pt",
    }

    # One process opens it, and finds every rank's weights in their places.
    model = load(tmp_path / "parts/checkpoint_last.pt", data)
    _, expert, tensor = LAYOUTS[layout]
    for rank, result in enumerate(resumed):
        saved = share(dict(model.named_parameters()), rank, expert, tensor, "swiglu" in flags)
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        assert all(torch.equal(result["weights"][name].float(), saved[name]) for name in trained)


def test_a_run_moves_between_layouts(ranks, alone, data, tmp_path):
    flags = f"{LM} --moe-activation swiglu --adam-eps 1e-3"
    on_layout(ranks, data, f"{flags} --max-update 2", tmp_path, 4, 2, 2)
    fairseq_cases.train(data, f"{flags} --max-update 4 --update-freq 4", tmp_path)
    found, *_ = on_layout(ranks, data, f"{flags} --max-update 8", tmp_path, 4, 4, 1)
    assert losses(found) == pytest.approx(losses(alone(f"{flags} --max-update 8")), rel=2e-5)


@pytest.mark.parametrize(
    "flag",
    [
        "--ddp-backend slowmo",
        "--use-bmuf",
        "--zero-sharding os",
        "--amp",
        "--optimizer adafactor",
        "--optimizer lamb",
        "--optimizer composite",
        "--fp16-adam-stats",
        "--decoder-layerdrop 0.1",
        "--moe-normalize-expert-grad sqrt_world_size",
        "--moe-expert-parallel-size 3",
    ],
)
def test_every_rank_refuses_by_name(ranks, data, tmp_path, flag):
    for message in ranks[2].refusal(
        data, f"{LM} --moe-expert-parallel-size 2 --max-update 1 {flag}", tmp_path
    ):
        assert flag.split()[0] in message


SPAWN = """
import sys, torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils
from fairseq_cli.train import main

if __name__ == "__main__":
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser()))
    torch.cuda.device_count = lambda: 2  # its launcher starts one process for each GPU
    utils.call_main(cfg, main)
"""


def test_under_fairseqs_own_launcher(data, tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN)
    flags = (
        f"{LM} --max-update 2 --moe-expert-parallel-size 2 --distributed-world-size 2 "
        f"--distributed-backend gloo --distributed-init-method file://{tmp_path}/store"
    )
    run(sys.executable, "spawn.py", data, *flags.split(), cwd=tmp_path, env={"OMP_NUM_THREADS": 1})
    model = load(tmp_path / "checkpoints/checkpoint_last.pt", data)
    assert model(**build(data, LM)[2]["net_input"])[0].isfinite().all()


def test_tensor_ranks_stop_at_the_same_time_whatever_their_clocks(ranks, data, tmp_path):
    found = on_layout(ranks, data, f"{LM} --stop-time-hours 1.5", tmp_path, 2, 1, 2, late_rank=1)
    assert [result["attempts"] for result in found] == [2, 2]


def test_with_sparse_attention(ranks, alone, data, tmp_path):
    check(ranks, alone, data, tmp_path, f"{LM} --sparse-attention bigbird", 4, 2, 2)
