"""Context parallelism, beside one process."""

import pytest
import torch

from moe_layers import layouts
from moe_layers.kernels.plans.documents import Sequences
from moe_layers.kernels.plans.schedule import Shape, schedule, sizes_of
from moe_layers.parallel.sizes import zigzag
from support import context_cases
from support.attention_oracle import projections
from support.oracle import assert_close
from support.ranks import Ranks

LENGTH = 104  # its chunks end within blocks
POSITION = torch.arange(LENGTH)
MASKS = {
    "key_padding_mask": torch.stack([POSITION < 5, POSITION > 90]),
    "document_ids": torch.stack([(POSITION >= 5).long() + (POSITION >= 30), POSITION * 0]),
}
LAYOUTS = {
    "bigbird": layouts.BigBird(different_layout_per_head=True),
    "fixed": layouts.Fixed(num_local_blocks=2),
    "custom": layouts.Custom(torch.eye(8).flip(0) + torch.eye(8)),
    "window": layouts.Window(size=20, first_tokens=3, block=16, attention="bidirectional"),
    "mean key": layouts.TopK(block=16, num_blocks=4, attention="bidirectional"),
    "indexer": layouts.TopK(block=16, num_blocks=4, scorer="indexer", attention="bidirectional"),
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4, "support.context_cases") as four:
        yield four


def check(ranks, name, causal, masks, backend, context, tensor, batch=2):
    tensors, grad = projections(batch, 4, LENGTH, 8, key_heads=2, width=4)
    tensors["sink_logits"], options = torch.randn(4), dict(masks)
    if name == "indexer":
        tensors |= {f"index_{x}": torch.randn(batch, n, LENGTH, 6) for x, n in (("q", 2), ("k", 1))}
        options["pool"] = 2
    if name == "fixed":
        tensors["bias"] = torch.randn(1, 4, LENGTH, LENGTH)
    problem = LAYOUTS[name], causal, tensors, grad
    expected, _ = context_cases.attend(*problem, dict(options), "torch")
    found = ranks.attend(*problem, options, backend, context, tensor)
    assert_close({key: sum(one[key] for one, _ in found) for key in expected}, expected)
    kept = [shape for shape in found[0][1] if len(shape) == 4 and shape[3] in (4, 8)]
    assert {shape[2] for shape in kept} == {LENGTH // context}, "no gathered keys are kept"


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("causal", "masks", "backend", "context", "tensor"),
    [(True, {}, "cpp", 4, 1), (True, MASKS, "cpp", 2, 2), (False, MASKS, "torch", 2, 2)],
    ids=["context 4", "packed", "bidirectional"],
)
def test_every_layout_equals_one_process(ranks, name, causal, masks, backend, context, tensor):
    check(ranks, name, causal, masks, backend, context, tensor)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU here")
@pytest.mark.parametrize("name", ["window", "mean key"])
def test_the_triton_kernels_take_a_ranks_chunks(ranks, name):
    check(ranks, name, True, {key: x[:1] for key, x in MASKS.items()}, "triton", 2, 2, batch=1)


def test_the_ranks_have_equal_work_under_a_causal_mask():
    def blocks_of(rank):
        sequences = Sequences(4096, tuple(zigzag([0, 4096], rank, 4)), ((0,),))
        plan = schedule(layout, Shape(sequences, 1, 0, 64, 4096, True), "cpu", False)
        return int(sizes_of(plan.tasks).sum())

    layout = layouts.Dense(block=64).build(1, 64)
    assert [blocks_of(rank) for rank in range(4)] == [64 * 65 // 2 // 4] * 4


def test_context_ranks_share_their_sequences_and_count_as_data_ranks(ranks):
    early, late = [0, 1, 6, 7], [2, 3, 4, 5]
    assert ranks.members(2) == [
        ([0, 1], 0, 2, 4, early), ([0, 1], 0, 2, 4, late),
        ([2, 3], 1, 2, 4, early), ([2, 3], 1, 2, 4, late),
    ]  # fmt: skip
    assert [one[:4] for one in ranks.members(2, 2)] == [([0, 2], 0, 1, 2), ([1, 3], 0, 1, 2)] * 2
    by_mesh = ranks.members("cp", mesh=("cp", "ep"))
    assert [one[:3] for one in by_mesh] == [([0, 2], 0, 2), ([1, 3], 1, 2)] * 2
    with pytest.raises(ValueError, match="pad it to a multiple of 4"):
        zigzag([0, 10], 0, 2)
