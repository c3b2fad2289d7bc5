"""The 1F1B overlap of the all-to-all, and all else of our layer that needs several ranks.

Megatron allows the overlap only in half precision, and its script allows delayed gradients and
offloading only with Transformer Engine. So these fields are set after its validation.
"""

import pytest
import torch

from moe_layers.monitoring.gradient_dump import largest_differences
from support.oracle import assert_close

CASES = "support.megatron_layer_cases"
EXPERT = "--expert-model-parallel-size 2 --global-batch-size 12 --swiglu --disable-bias-linear"
SHARED = "--moe-shared-expert-intermediate-size 20"
BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
LATENT = "--moe-latent-size 10"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
OVERLAP = {"overlap_moe_expert_parallel_comm": True, "moe_token_dispatcher_type": "alltoall"}
DELAY = OVERLAP | {"delay_wgrad_compute": True}


def flex(backend):
    return {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}


def check(ranks, flags, steps, *variants):
    for theirs, *of_ours in ranks.of(CASES).beside_megatrons_own(flags, steps, *variants):
        for ours in of_ours:
            assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
            assert_close(ours["gradients"], theirs["gradients"])
            assert_close(ours["logged"], theirs["logged"])
            torch.testing.assert_close(ours["biases"], theirs["biases"], atol=0, rtol=0)


def test_20_overlapped_steps_match_megatrons_own_layer(megatron, tiny):
    flags = f"{tiny} {EXPERT} {SHARED} {BIAS} --num-layers 3 --moe-layer-freq [1,0,1]"
    check(megatron.ranks(2), f"{flags} --overlap-grad-reduce", 20, ("", DELAY))


def test_so_do_the_other_ways_to_overlap(megatron, tiny):
    losses = "--moe-router-load-balancing-type seq_aux_loss aux_loss"
    flags = f"{tiny} {EXPERT} {SHARED} --moe-shared-expert-gate {losses} --moe-aux-loss-coeff .1 .2"
    variants = [
        ("", OVERLAP),
        ("--moe-exchange-chunks 2", DELAY | flex("deepep")),
        (f"{SELECTIVE} layernorm shared_experts", DELAY | flex("hybridep")),
        ("--moe-backend torch", DELAY | {"ep_overlap_early_attn_memory_release": True}),
    ]
    if megatron.is_newest:
        full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        variants.append((full, DELAY))
    # With one sequence, what the router keeps is a view of the norm's output, which is discarded.
    check(megatron.ranks(2), f"{flags} --micro-batch-size 1 --global-batch-size 6", 2, *variants)


def test_with_virtual_stages_and_multi_token_prediction(newest, tiny):
    stages = "--pipeline-model-parallel-size 2 --virtual-pipeline-model-parallel-size 2"
    flags = f"{tiny} {EXPERT} {SHARED} {stages} --num-layers 4 --global-batch-size 16"
    flags += " --mtp-num-layers 1 --position-embedding-type rope --overlap-grad-reduce"
    check(newest.ranks(4), flags, 3, ("", DELAY))


def test_each_piece_of_work_falls_in_its_own_step(megatron, tiny):
    flags = f"{tiny} {EXPERT} {SHARED} --num-layers 1"
    first = "pre_dispatch_computation" if megatron.is_newest else "attn"
    for delays, step in ((DELAY, "backward_dw"), (OVERLAP, "backward")):
        # Three microbatches. The tokens and their scores travel apart.
        expected = {
            ("all-to-all", f"moe_{node} {way}"): count
            for node, count in (("dispatch", 6), ("combine", 3))
            for way in ("forward", "backward")
        } | {
            (f"{kind} {weight}", f"{node} {step}"): 3
            for kind, node in (("routed", "mlp"), ("shared", first))
            for weight in ("w_in", "w_out")
        }
        assert megatron.ranks(2).of(CASES).places_of_work(flags, delays) == [expected] * 2


@pytest.mark.parametrize(
    "more",
    [
        f"{LATENT} --moe-bias true --use-distributed-optimizer --overlap-grad-reduce",
        "--moe-routing-weigh input --moe-shared-gate residual --moe-exchange-chunks 2",
    ],
)
def test_our_own_options_overlap_too_and_need_no_fused_accumulation(megatron, tiny, more):
    cases, flags = megatron.ranks(2).of(CASES), f"{tiny} {EXPERT} {SHARED} {more}"
    plain, overlapped = cases.gradients(flags), cases.gradients(flags, DELAY, fused=False)
    for found, expected in zip(overlapped, plain, strict=True):
        assert_close(found, expected)


def test_megatron_can_wait_for_every_parameter(installed, tiny):
    flags = f"{tiny} {EXPERT} {SHARED} {LATENT} --moe-shared-expert-gate --moe-bias true"
    flags += " --moe-latent-norm layer --moe-routing-score cosine --moe-routing-bias true"
    assert installed.ranks(2).of(CASES).ungathered_at_use(flags) == [[], []]


@pytest.mark.parametrize(
    ("modules", "fields", "widths"),
    [
        (["expert_fc1"], {}, {16}),
        (["moe_act"], {}, {24}),
        (["moe_act", "expert_fc1"], DELAY, {16, 24}),
    ],
)
def test_offloading_frees_what_it_names(megatron, tiny, modules, fields, widths):
    cases, flags = megatron.ranks(2).of(CASES), f"{tiny} {EXPERT} --moe-bias true"
    offloading = {"fine_grained_activation_offloading": True, "min_offloaded_tensor_size": 1}
    results = cases.offloaded(flags, offloading | fields | {"offload_modules": modules})
    for (found, left), expected in zip(results, cases.gradients(flags), strict=True):
        assert set(left) == {(width, True) for width in widths}
        assert_close(found, expected)


@pytest.mark.parametrize(
    "layout",
    ["--expert-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"],
)
def test_latent_experts_match_one_process(megatron, tiny, tmp_path, layout):
    flags = f"{tiny} {LATENT} {SHARED} --swiglu --disable-bias-linear --moe-bias true "
    flags += "--moe-use-norm-before-up-proj" if megatron.is_newest else "--moe-latent-norm rms"
    (alone,) = megatron.ranks(1).on_layout(flags, 20, tmp_path / "alone")
    split = megatron.ranks(2).on_layout(f"{flags} {layout}", 20, tmp_path / "split")
    assert max(largest_differences(tmp_path / "split", tmp_path / "alone", 1).values()) <= 2e-5
    for key, tolerance in (("loss", {"abs": 1e-4}), ("grad_norm", {"rel": 1e-3})):
        found, expected = ([one[key] for one in run["records"]] for run in (split[0], alone))
        assert found == pytest.approx(expected, **tolerance)
    shapes = {key.partition("mlp.")[2]: one.shape for (key, _), one in alone["weights"].items()}
    assert shapes["fc1_latent_proj.weight"] == (10, 16) and shapes["fc2_norm.weight"] == (10,)
    assert shapes["fc2_latent_proj.weight"] == (16, 10) and shapes["router.weight"] == (4, 16)
    assert shapes["experts.experts.linear_fc2.weight"] == (10, 12)
    assert shapes["shared_experts.linear_fc2.weight"] == (16, 20)


@pytest.mark.parametrize(
    ("flags", "granularity"),
    [
        ("--expert-model-parallel-size 2 --moe-router-pre-softmax", 2),
        ("--tensor-model-parallel-size 2 --sequence-parallel --swiglu --disable-bias-linear", 2),
        ("--squared-relu", 1),
    ],
)
def test_upcycling_gives_what_megatrons_own_layer_gets(megatron, tiny, flags, granularity):
    for theirs, ours in megatron.ranks(2).of(CASES).upcycled(f"{tiny} {flags}", granularity):
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_upcycling_refuses_what_a_dense_model_cannot_fill(megatron, tiny):
    for flag in (LATENT, "--moe-experts-per-layer 4,6"):
        (message,) = megatron.ranks(1).of(CASES).upcycling_refusal(f"{tiny} {flag}")
        assert "--moe-use-upcycling" in message and flag.split()[0] in message


def test_a_layer_built_on_the_meta_device_gets_its_weights_and_marks(megatron, tiny):
    flags = f"{tiny} {EXPERT} {SHARED} {BIAS} {LATENT} --hidden-size 64 --num-experts 8"
    for usual, late in megatron.ranks(2).of(CASES).built_on_meta(flags):
        assert late.keys() == usual.keys()
        assert late["moe.experts.w_in"][1]["allreduce"] is False
        assert not late["moe.router.balancing.bias"][0].any()
        for name, (tensor, marks) in late.items():
            assert marks == usual[name][1]
            assert tensor.std().item() == pytest.approx(usual[name][0].std().item(), rel=0.2), name


def test_the_shared_expert_alone_can_be_recomputed(megatron, tiny):
    cases, flags = megatron.ranks(1).of(CASES), f"{tiny} {SHARED} --disable-bias-linear"
    flags += " --moe-dropout 0.2 --overlap-grad-reduce"
    recomputing = f"{flags} {SELECTIVE} shared_experts"
    assert cases.kept_for_backward(flags)[0] - cases.kept_for_backward(recomputing)[0] == {20}
    torch.testing.assert_close(cases.gradients(recomputing), cases.gradients(flags), atol=0, rtol=0)
