"""Wrappers by parallel layouts by operations: each cell equals one process, or is refused."""

import functools

import pytest
import torch

from support import torch_tool_cases
from support import wrapper_cases as cases
from support.oracle import assert_close
from support.ranks import Ranks

ONE, DATA, EXPERT_2, EXPERT_4, TENSOR = (1, 1), (1, 1), (2, 1), (4, 1), (2, 2)
LAYOUTS = [DATA, EXPERT_2, EXPERT_4, TENSOR]
EVERYWHERE = [
    [], ["checkpoint"], ["compile", "DDP"], ["masks", "DDP"], ["FSDP"],
    ["checkpoint", "compile", "FSDP"], ["masks", "FSDP"],
]  # fmt: skip
ADAPTED = [["LoRA", "DDP"], ["LoRA", "FSDP"], ["PEFT"], ["PEFT", "DDP"], ["PEFT", "FSDP"]]
AT_EXPERT_2 = [
    ["reentrant", "FSDP"], ["FSDP, root alone"], ["FSDP, kept gathered"], ["FSDP, regrouped"],
    ["FSDP, offloaded"], ["FSDP, one ignored"], ["HSDP"], ["replicate"],
    ["torch's FSDP, experts ignored"], ["torch's FSDP, experts apart"],
]  # fmt: skip
MATRIX = [
    *[(wrappers, layout) for wrappers in EVERYWHERE for layout in LAYOUTS],
    *[(wrappers, layout) for wrappers in ADAPTED for layout in (EXPERT_2, EXPERT_4)],
    *[(wrappers, EXPERT_2) for wrappers in AT_EXPERT_2],
    (["torch's FSDP"], DATA), (["HSDP"], DATA), (["PEFT", "FSDP"], DATA),
    (["FSDP"], {"ep": 2, "dp": 2}), (["FSDP"], {"tp": 2, "ep": 2}), (["DDP"], {"ep": 2, "dp": 2}),
]  # fmt: skip


@pytest.fixture(scope="module")
def four():
    with Ranks(4, "support.wrapper_cases") as ranks:
        yield ranks


def whole(of_ranks):
    """From every rank's pieces. Ranks that hold the same element must agree on its bits."""
    found = {}
    for name, (shape, _) in of_ranks[0].items():
        tensor = torch.full(shape, torch.nan)
        for place, piece in (piece for rank in of_ranks for piece in rank[name][1]):
            assert (tensor[place].isnan() | (tensor[place] == piece)).all(), name
            tensor[place] = piece
        found[name] = tensor
    return found


def merged(results):
    assert len({result["norm"].item() for result in results}) == 1
    found = {"norm": results[0]["norm"]}
    for kind in ("gradients", "weights"):
        found |= {(kind, name): one for name, one in whole([r[kind] for r in results]).items()}
    return found


@functools.cache
def on_one_process(steps, *wrappers, **sizes):
    expected = merged([cases.train(ONE, wrappers, steps=steps, **sizes)])
    assert expected["norm"] > 0.05, "the step is clipped"
    return expected


def own_changes(wrappers):
    return [name for name in wrappers if name in cases.CHANGE_THE_MODEL]


@pytest.mark.parametrize(("wrappers", "layout"), MATRIX, ids=str)
def test_a_step_a_save_and_loads_elsewhere_equal_one_process(four, tmp_path, wrappers, layout):
    bare = own_changes(wrappers)
    assert_close(merged(four.train(layout, wrappers, save=tmp_path)), on_one_process(1, *bare))
    assert_close(merged([cases.train(ONE, bare, load=tmp_path)]), on_one_process(2, *bare))
    assert_close(merged(four.train(layout, wrappers, load=tmp_path)), on_one_process(2, *bare))


@pytest.mark.parametrize("store", cases.STORES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((EXPERT_2, ["FSDP"]), (EXPERT_4, ["compile", "DDP"])),
        ((EXPERT_2, ["checkpoint", "DDP"]), (DATA, ["compile", "FSDP"])),
        ((EXPERT_4, ["FSDP"]), (EXPERT_2, ["FSDP"])),
    ],
    ids=str,
)
def test_a_checkpoint_moves_between_layouts_and_wrappers(four, tmp_path, store, first, second):
    adam = {"adam": True} if second[0] == EXPERT_4 else {}
    four.train(*first, save=tmp_path / "run", store=store, **adam)
    resume = {"load": tmp_path / "run", "store": store, **adam}
    assert_close(merged(four.train(*second, **resume)), on_one_process(2, **adam))
    assert_close(merged([cases.train(ONE, [], **resume)]), on_one_process(2, **adam))


@pytest.mark.parametrize(("experts", "store"), [(2, "dcp"), (6, "dcp"), (6, "ours")])
def test_fsdp_on_sizes_that_the_ranks_do_not_divide(four, tmp_path, experts, store):
    sizes = {"experts": experts, "width": 5, "hidden": 3}
    found = four.train(EXPERT_2, ["FSDP"], save=tmp_path, store=store, **sizes)
    assert_close(merged(found), on_one_process(1, **sizes))
    found = four.train(DATA, ["FSDP"], load=tmp_path, store=store, **sizes)
    assert_close(merged(found), on_one_process(2, **sizes))


@pytest.mark.parametrize(
    ("wrappers", "defer", "chunks"),
    [(["FSDP"], True, 1), (["FSDP"], False, 3), (["checkpoint", "FSDP"], True, 2)],
)
def test_fsdp_with_accumulated_gradients_and_exchange_chunks(four, wrappers, defer, chunks):
    options = {"defer": defer, "chunks": chunks, "foreach": True, "depth": 2}
    found = four.train(EXPERT_2, wrappers, steps=2, **options)
    assert_close(merged(found), on_one_process(2, defer=False, depth=2))


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_fsdp_in_bf16_equals_a_bf16_model_on_one_process(four, layout):
    model, groups, optimizer = cases.build(ONE, [])
    gradients = whole([cases.step(model.bfloat16(), groups, optimizer, 0)[0]])
    found = whole([one["gradients"] for one in four.train(layout, ["FSDP in bf16"])])
    for name, expected in gradients.items():  # a few roundings to 8 bits apart
        assert (found[name] - expected).norm() <= 2**-5 * expected.norm(), name


@pytest.mark.parametrize("root_too", [False, True])
@pytest.mark.parametrize(("layout", "ours"), [(DATA, False), (DATA, True), (EXPERT_2, True)])
def test_the_experts_as_a_bf16_unit_of_their_own(four, layout, ours, root_too):
    norm = four.experts_alone_in_bf16(layout, ours, root_too)[0]
    assert norm.item() == pytest.approx(on_one_process(1)["norm"].item(), rel=0.05)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_from_the_meta_device_a_seed_gives_the_model_of_one_process(four, layout):
    found = four.from_meta(layout, ["checkpoint", "FSDP"][layout == DATA :], seed=0)
    expected = whole([cases.located(cases.build(ONE, [])[0], lambda tensor: tensor)])
    torch.testing.assert_close(whole([rank[0] for rank in found]), expected, rtol=0, atol=0)
    assert_close({"norm": found[0][1]}, {"norm": on_one_process(1)["norm"]})


@pytest.mark.parametrize(("case", "layout"), [("layer_from_meta", DATA), ("upcycled", EXPERT_2)])
def test_a_sharded_layer_is_filled_as_on_one_process(four, case, layout):
    found, expected = getattr(four, case)(layout), [getattr(cases, case)(ONE)]
    torch.testing.assert_close(whole(found), whole(expected), rtol=0, atol=0)


def test_a_rank_holds_a_quarter_of_the_state(four):
    sizes = {"width": 32, "hidden": 32}
    assert max(four.elements_held(EXPERT_2, **sizes)) < 0.252 * cases.elements_held(ONE, **sizes)


def test_a_loss_scaler_skips_a_step_on_all_ranks(four):
    assert four.overflow_under_fsdp() == [True] * 4


def test_dcp_keeps_all_experts_of_a_plain_state_dict(four, tmp_path):
    saved = whole(four.through_dcp(EXPERT_2, tmp_path, saves=True))
    for found in (
        four.through_dcp(EXPERT_4, tmp_path, False),
        [cases.through_dcp(ONE, tmp_path, False)],
    ):
        torch.testing.assert_close(whole(found), saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda _: ("build", EXPERT_2, ["torch's FSDP"]), "use moe_layers.fully_shard"),
        (lambda _: ("build", TENSOR, ["masks", "torch's FSDP"]), "use moe_layers.fully_shard"),
        (lambda _: ("build", EXPERT_2, ["FSDP1"]), "use moe_layers.fully_shard"),
        (lambda _: ("train", TENSOR, ["LoRA"]), "with no tensor parallelism"),
        (lambda _: ("train", TENSOR, ["PEFT", "FSDP"]), "with no tensor parallelism"),
        (lambda _: ("shard_wrongly", "mesh"), "give one of all 4 data ranks"),
        (lambda _: ("shard_wrongly", "groups"), "pass Groups.create or Groups.from_mesh"),
        (lambda _: ("create_graph", EXPERT_2), "does not support second derivatives"),
        (lambda root: ("through_dcp", TENSOR, root, True), "use moe_layers.save_checkpoint"),
        (lambda root: ("through_dcp", EXPERT_2, root, True, True), "a copy of one rank's experts"),
        (lambda root: ("train", EXPERT_2, ["PEFT"], root, None, "dcp"), "save_checkpoint"),
        (lambda root: ("train", EXPERT_2, ["LoRA", "FSDP"], root, None, "dcp"), "save_checkpoint"),
        (lambda root: ("train", TENSOR, ["FSDP"], root, None, "whole"), "save_checkpoint"),
        (lambda root: ("save_pipeline_stages", root), "Pipeline stages need"),
        (lambda root: ("save_pretrained", EXPERT_2, root), "load that checkpoint on one process"),
    ],
)
def test_the_other_cells_are_refused_before_anything_is_written(four, tmp_path, call, remedy):
    for message in four.refusal(*call(tmp_path / "run")):
        assert remedy in message
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".md"]


@pytest.mark.parametrize(
    ("mesh", "dims", "of_rank_1"),
    [
        (((2, 2), ("dp", "ep")), {}, [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1], [1], [1, 3]]),
        (((2, 2), ("ep", "dp")), {}, [[0, 1, 2, 3], [0, 1, 2, 3], [1, 3], [1], [0, 1]]),
        (((2, 2), ("pp", "ep"), "ep"), {}, [[0, 1], [0, 1], [0, 1], [1], [1]]),
        (
            ((2, 2), ("dp", "tp")),
            {"expert": None, "tensor": "tp"},
            [[0, 1, 2, 3], [1, 3], [1], [0, 1], [1, 3]],
        ),
    ],
)
def test_groups_from_a_mesh(four, mesh, dims, of_rank_1):
    assert four.ranks_from_mesh(*mesh, **dims)[1] == of_rank_1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert": "experts"}, "among the mesh's ('dp', 'ep')"),
        ({"tensor": "ep"}, "a dimension of its own"),
        ({"ranks": [0, 1, 3, 2]}, "must rise"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(four, options, message):
    assert message in four.refusal("ranks_from_mesh", (2, 2), ("dp", "ep"), **options)[0]


@pytest.fixture
def tools(four):
    return four.of("support.torch_tool_cases")


@pytest.mark.parametrize("wrappers", [[], ["DDP"], ["FSDP"]], ids=str)
@pytest.mark.parametrize("layout", [EXPERT_2, EXPERT_4, TENSOR], ids=str)
def test_torchs_own_clipping_counts_every_expert_once(tools, layout, wrappers):
    assert_close(merged(tools.clipped_by_torch(layout, wrappers)), on_one_process(1))


def test_torchs_tools_that_would_mix_experts_are_refused(tools):
    for zero, averager, other_norm, over_replicas in tools.refusals_of_mixing():
        assert "ZeroRedundancyOptimizer would mix" in zero
        assert "averager would mix" in averager
        assert "norm_type=1" in other_norm
        assert over_replicas == "nothing was refused"


@pytest.mark.parametrize("wrapper", ["DDP", "torch's FSDP"])
def test_layers_without_groups_balance_over_their_wrappers_ranks(tools, wrapper):
    expected = torch_tool_cases.bias_without_groups(None)
    assert expected.any()
    assert all(torch.equal(bias, expected) for bias in tools.bias_without_groups(wrapper))


def test_layers_share_their_experts_under_fsdp_or_are_refused(tools):
    expected = whole([torch_tool_cases.gradients_with_shared_experts(ONE)])
    assert_close(whole(tools.gradients_with_shared_experts(EXPERT_2)), expected)
    assert "share the whole module" in tools.refusal_of_one_shared_weight()[0]


@pytest.mark.parametrize("layout", [EXPERT_2, EXPERT_4], ids=str)
def test_a_divide_factor_holds_for_the_experts_too(tools, layout):
    mean, total = (whole(tools.gradients_divided_by(layout, factor)) for factor in (4, 1))
    assert_close(mean, whole(tools.gradients_divided_by(DATA, 4)))
    assert_close(total, {name: 4 * gradient for name, gradient in mean.items()})


def test_the_deprecated_save_keeps_all_experts_and_a_tuple_is_refused(tools, tmp_path):
    assert all("is a tuple" in message for message in tools.save_the_old_way(tmp_path))
    saved = whole([cases.located(cases.build(ONE, [])[0], lambda tensor: tensor)])
    assert_close(whole([cases.through_dcp(ONE, tmp_path, saves=False)]), saved)


def test_shards_and_their_copies_are_refused_in_extra(tools, tmp_path):
    for of_extra, of_a_copy in tools.refusals_of_extra(tmp_path):
        assert all("only rank 0's `extra` is saved" in message for message in of_extra), of_extra
        assert "is a copy of one rank's experts" in of_a_copy
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_nested_optimizer_state_is_whole_or_refused(tools, tmp_path):
    for refusal, restored in tools.nested_moments(tmp_path):
        assert "nests the tensors of a split weight" in refusal
        assert restored


def test_a_save_by_one_rank_does_not_pass_for_whole(tools, tmp_path):
    for message in tools.load_what_rank_0_saved_alone(tmp_path):
        assert "lacks this rank's part of experts.w_in" in message


def test_torchs_clipping_spans_our_mesh_and_its_own(tools):
    assert_close(merged(tools.clipped_under_both_kinds_of_fsdp()), on_one_process(1))
