"""Megatron's own parallelism with our layer, beside one process."""

import pytest
import torch

from moe_layers.monitoring.gradient_dump import largest_differences
from support.megatron_flags import SPEC
from support.oracle import assert_close
from support.ranks import Ranks

EXPERT, TENSOR = "--expert-model-parallel-size", "--sequence-parallel --tensor-model-parallel-size"
LAYOUTS = {
    "data 2": (2, ""),
    "expert 2": (2, f"{EXPERT} 2"),
    "expert 4": (4, f"{EXPERT} 4"),
    "tensor 2": (2, f"{TENSOR} 2"),
    "expert 2 x tensor 2": (4, f"{EXPERT} 2 {TENSOR} 2"),
    "expert 2 with 2 replicas": (4, f"{EXPERT} 2"),
    "tensor 2 with expert-tensor 1": (2, f"{TENSOR} 2 --expert-tensor-parallel-size 1"),
    "tensor 2 with expert 4": (4, f"{TENSOR} 2 {EXPERT} 4 --expert-tensor-parallel-size 1"),
    "expert-tensor 2 alone": (2, "--expert-tensor-parallel-size 2"),
    "pipeline 2 x expert 2": (4, f"{EXPERT} 2 --pipeline-model-parallel-size 2"),
}
CONTEXT = "--context-parallel-size 2"
WITH_CONTEXT = {
    "context 2 x expert 2": (4, f"{CONTEXT} {EXPERT} 2"),
    "context 2 x tensor 2": (4, f"{CONTEXT} {TENSOR} 2"),
}
MODEL = "--swiglu --disable-bias-linear --moe-bias true --moe-z-loss-coeff 0.01"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SHARDED_OPTIMIZER = "--use-distributed-optimizer --overlap-grad-reduce"


@pytest.fixture(scope="module")
def ranks(two_ranks):
    with Ranks(4, "support.megatron_cases") as four:
        yield {2: two_ranks, 4: four}


def column(records, key):
    return [record[key] for record in records]


def check(ranks, one_rank, folder, flags, layout, steps=1, **options):
    size, sizes = (LAYOUTS | WITH_CONTEXT)[layout]
    (expected,) = one_rank.on_layout(flags, steps, folder / "alone", **options)
    found = ranks[size].on_layout(f"{flags} {sizes}", steps, folder / "split", **options)
    errors = largest_differences(folder / "split", folder / "alone", 1)
    assert {"experts", "router", "attention"} <= errors.keys()
    assert max(errors.values()) <= 2e-5, errors
    first, wanted = found[0]["records"][0], expected["records"][0]
    for key in ("loss", "grad_norm", "balance_loss"):
        assert first[key] == pytest.approx(wanted[key], rel=2e-5)
    assert first["tokens_per_expert"] == wanted["tokens_per_expert"]
    assert column(found[0]["records"], "loss") == pytest.approx(
        column(expected["records"], "loss"), abs=1e-4
    )
    copies = {}
    for result in found:
        assert column(result["records"], "grad_norm") == column(found[0]["records"], "grad_norm")
        for place, weight in result["weights"].items():
            assert torch.equal(weight, copies.setdefault(place, weight)), place
    return found, expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_and_replicas_stay_equal_for_10_steps(
    ranks, one_rank, tiny, tmp_path, layout
):
    check(ranks, one_rank, tmp_path, f"{tiny} {MODEL}", layout, steps=10)


@pytest.mark.parametrize(
    "layout", ["expert 2 x tensor 2", "pipeline 2 x expert 2", "expert 2 with 2 replicas"]
)
@pytest.mark.parametrize(
    "more",
    [
        SHARDED_OPTIMIZER,
        f"{RECOMPUTE} --overlap-grad-reduce",
        "--recompute-granularity selective --recompute-modules moe --moe-exchange-chunks 2",
        "--calculate-per-token-loss --moe-exchange-ranks-per-node 2 --moe-layer-freq [0,1]",
    ],
)
def test_megatrons_other_ways_to_train(ranks, one_rank, tiny, tmp_path, layout, more):
    found, _ = check(ranks, one_rank, tmp_path, f"{tiny} {MODEL} {more}", layout, steps=3)
    if "ranks-per-node" in more:  # the last rank has an MoE layer on every layout
        logged = dict(entry.split() for entry in found[-1]["exchange"].split("|")[1:])
        parts = [float(logged[f"exchange_{way}_nodes_mb"]) for way in ("within", "between")]
        assert sum(parts) == pytest.approx(float(logged["exchange_mb"]), abs=0.0015)
        assert (parts[1] > 0) == (layout == "expert 2 x tensor 2")


@pytest.mark.parametrize("layout", ["expert 2 x tensor 2", "pipeline 2 x expert 2"])
@pytest.mark.parametrize(
    "routing",
    [
        "--moe-preset deepseek_v3 --moe-router-topk 2 --moe-routing-balancing-rate 0.02 "
        "--moe-losses-sequence 0.1 --moe-shared-expert-gate --moe-experts-per-layer 4,16",
        "--moe-routing-score cosine --moe-routing-cosine-dim 8 --moe-apply-probs-on-input "
        "--moe-shared-hidden-dim 6 --moe-shared-gate residual",
    ],
    ids=["deepseek", "cosine"],
)
def test_other_routings(ranks, one_rank, tiny, tmp_path, layout, routing):
    check(ranks, one_rank, tmp_path, f"{tiny} {MODEL} {routing}", layout, steps=3)


def test_the_global_loss_is_that_of_one_process_with_the_whole_batch(ranks, one_rank, tiny):
    """Megatron's own layer makes this gradient smaller with every data-parallel rank."""
    flags = f"{tiny} {SPEC} --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 9"
    flags += " --disable-bias-linear"
    (expected,) = one_rank.train(f"{flags} --micro-batch-size 8", 3)
    found = ranks[4].train(f"{flags} --micro-batch-size 4 {LAYOUTS['expert 2 x tensor 2'][1]}", 3)
    assert column(found[0], "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=2e-5)


@pytest.mark.parametrize("layout", ["tensor 2", "expert 2 x tensor 2"])
@pytest.mark.parametrize(
    "loss", ["--moe-aux-loss-coeff 1", "--moe-aux-loss-coeff 0 --moe-z-loss-coeff 1"]
)
def test_each_of_the_routers_losses_alone(ranks, one_rank, tiny, tmp_path, layout, loss):
    flags = f"{tiny} --disable-bias-linear {loss}"
    found, expected = check(ranks, one_rank, tmp_path, flags, layout, task_weight=0)
    assert expected["records"][0]["grad_norm"] > 0.01
    ((name, logged),) = expected["logged"].items()
    torch.testing.assert_close(sum(result["logged"][name] for result in found), logged)


@pytest.mark.parametrize("more", ["", "--calculate-per-token-loss"])
def test_the_routers_losses_count_real_tokens_over_all_tensor_ranks(ranks, one_rank, tiny, more):
    flags = f"{tiny} {MODEL} {more}"
    (expected,) = one_rank.padded_losses(flags)
    assert expected.any()
    for found in ranks[2].padded_losses(f"{flags} {TENSOR} 2"):
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ("expert 2 x tensor 2", ""),
        ("pipeline 2 x expert 2", "--bf16"),
        ("expert 2 with 2 replicas", SHARDED_OPTIMIZER),
        ("expert 2 x tensor 2", f"{SHARDED_OPTIMIZER} --bf16"),
    ],
)
def test_a_resumed_run_repeats_the_uninterrupted_one(ranks, tiny, tmp_path, layout, more):
    size, sizes = LAYOUTS[layout]
    flags = f"{tiny} {SPEC} {MODEL} {sizes} {more} --hidden-dropout 0.1 --moe-dropout 0.1"
    whole = ranks[size].train(flags, 6)[0]
    first = ranks[size].train(f"{flags} --save {tmp_path}", 3, save=True)[0]
    assert first + ranks[size].train(f"{flags} --save {tmp_path}", 3)[0] == whole


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-model-parallel-size 2", "add --sequence-parallel"),
        (f"{EXPERT} 2 --num-experts 3", "The nearest that do: expert=1"),
    ],
)
def test_every_rank_refuses(ranks, tiny, flags, message):
    for refusal in ranks[2].refusal(f"{tiny} {SPEC} {MODEL} {flags}"):
        assert message in refusal


SPARSE = (
    "--seq-length 96 --sparse-attention bigbird --sparse-attention-different-layout-per-head true"
)


@pytest.mark.parametrize("layout", ["tensor 2", "expert 2 x tensor 2", "pipeline 2 x expert 2"])
def test_with_sparse_attention(ranks, one_rank, tiny, tmp_path, layout):
    check(
        ranks, one_rank, tmp_path, f"{tiny} {MODEL} {SPARSE} --num-query-groups 2", layout, steps=3
    )


INDEXER = (
    "--sparse-attention topk --sparse-attention-block 16 --sparse-attention-num-blocks 4 "
    "--sparse-attention-scorer indexer"
)


@pytest.mark.parametrize(
    ("layout", "attention"),
    [
        ("context 2 x tensor 2", f"{INDEXER} {RECOMPUTE} --softmax-type learnable"),
        ("context 2 x tensor 2", SPARSE),
        ("context 2 x expert 2", f"{INDEXER} --calculate-per-token-loss {SHARDED_OPTIMIZER}"),
        ("context 2 x expert 2", "--sparse-attention window --window-size [20,0]"),
        (
            "pipeline 2 x expert 2",
            f"{INDEXER} --sparse-attention-dense-steps 2 --sparse-attention-layers 1",
        ),
    ],
)
def test_windows_and_indexers_on_context_ranks_and_stages(
    ranks, one_rank, tiny, tmp_path, layout, attention
):
    flags = f"{tiny} {MODEL} --seq-length 96 --num-query-groups 2 --position-embedding-type rope"
    found, expected = check(ranks, one_rank, tmp_path, f"{flags} {attention}", layout, steps=3)
    for key in ("indexer_loss", "indexer_recall") if INDEXER in attention else ():
        assert found[0]["records"][0][key] == pytest.approx(expected["records"][0][key], rel=2e-5)


@pytest.mark.parametrize("more", ["", "--bf16", SHARDED_OPTIMIZER])
@pytest.mark.slow
def test_a_run_moves_between_layouts_and_keeps_its_attention(ranks, one_rank, tiny, tmp_path, more):
    flags = f"{tiny} {SPEC} {MODEL} {SPARSE} {more}"
    (whole,) = one_rank.train(flags, 6)
    flags += f" --save {tmp_path}"
    moved = ranks[4].train(f"{flags} {EXPERT} 2 {TENSOR} 2", 2, save=True)[0]
    flags += " --sparse-attention-seed 5"  # the saved layouts win
    moved += one_rank.train(flags, 2, save=True)[0]
    moved += ranks[4].train(f"{flags} {LAYOUTS['pipeline 2 x expert 2'][1]}", 2)[0]
    assert column(moved, "loss") == pytest.approx(
        column(whole, "loss"), abs=0.02 if more == "--bf16" else 1e-4
    )


@pytest.mark.parametrize(("stages", "pattern"), [(2, "[0,0,1,1]"), (4, "[0,0,0,0,1,1,1,1]")])
def test_virtual_stages_whose_first_chunk_is_dense_match_one_process(
    ranks, one_rank, tiny, stages, pattern
):
    flags = f"{tiny} {MODEL} --num-layers {2 * stages} --moe-layer-freq {pattern} "
    flags += "--moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    flags += "--global-batch-size 16"
    ((gradients, biases),) = one_rank.of("support.megatron_pipeline").steps(flags, 2)
    found = ranks[stages].of("support.megatron_pipeline").steps(flags, 2, stages, virtual=2)
    assert_close({name: one for part, _ in found for name, one in part.items()}, gradients)
    assert len(biases) == stages
    assert all(bias.any() for bias in biases.values())
    moved = {name: one for _, part in found for name, one in part.items()}
    torch.testing.assert_close(moved, biases, atol=0, rtol=0)
