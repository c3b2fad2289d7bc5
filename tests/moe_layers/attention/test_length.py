"""Long layouts cost what their live blocks cost, and checkpoints can grow longer."""

import copy
import json

import pytest
import torch

from moe_layers import SparseAttention, layouts
from moe_layers.attention import stored
from moe_layers.kernels.plans import documents, schedule
from support.attention_oracle import found_results, projections
from support.oracle import assert_same_bits
from support.processes import run_python

A_MILLION_TOKENS = """
import json, resource, torch
from moe_layers import SparseAttention, layouts

def step(layout, length):
    q, k, v = torch.randn(3, 1, 8, 1024, 64, requires_grad=True)
    attention = SparseAttention(layout, 8, length, causal=True)
    attention(q, k, v).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

kinds = layouts.Dense, layouts.Fixed, layouts.Variable, layouts.BigBird, layouts.Longformer
every = [kind(block=64) for kind in (*kinds, layouts.SlidingWindow, layouts.Window, layouts.TopK)]
before = max(step(layout, 1024) for layout in every)
print(json.dumps({repr(layout): step(layout, 2**20) - before for layout in every}))
"""
LAYOUTS = [
    layouts.Fixed(num_local_blocks=2, horizontal_global_attention=True),
    layouts.Variable(num_random_blocks=1, global_block_indices=[1, 99]),
    layouts.BigBird(different_layout_per_head=True),
    layouts.SlidingWindow(),
]


def test_a_layout_for_a_million_tokens_and_a_short_step_add_under_64_mib():
    added = json.loads(run_python(A_MILLION_TOKENS).stdout.splitlines()[-1])
    assert len(added) == 8
    assert max(added.values()) < 64, added


def as_areas(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(stored, "LARGEST_GRID", 0)
        return SparseAttention(*arguments)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
@pytest.mark.parametrize("causal", [None, True])
def test_areas_give_what_the_grid_gives_and_are_saved_as_it(monkeypatch, layout, causal):
    grid, areas = (
        SparseAttention(layout, 2, 200, causal),
        as_areas(monkeypatch, layout, 2, 200, causal),
    )
    for length in (200, 70):
        problem = projections(1, 2, length, 4)
        torch.testing.assert_close(areas.state_dict(), grid.state_dict())
        assert_same_bits(found_results(areas, *problem), found_results(grid, *problem))
    assert not areas._stored.has_grid
    assert torch.equal(areas.layout, grid.layout)


@pytest.mark.parametrize(
    "change",
    [
        lambda module, other: module.load_state_dict(other.state_dict()),
        lambda module, other: module.state_dict()["layout"].copy_(other.layout),
        lambda module, other: module.layout.copy_(other.layout),
    ],
    ids=["load", "load in place", "edit"],
)
def test_another_layout_wins_over_the_areas(monkeypatch, change):
    module = as_areas(monkeypatch, layouts.BigBird(), 1, 2048)
    other, (tensors, _) = (
        SparseAttention(layouts.BigBird(seed=1), 1, 2048),
        projections(1, 1, 300, 4),
    )
    before = module(**tensors)
    change(module, other)
    assert torch.equal(copy.deepcopy(module)(**tensors), other(**tensors))
    assert not torch.equal(module(**tensors), before)


@pytest.mark.parametrize("areas", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_a_checkpoint_moves_to_a_longer_length_and_keeps_its_blocks(monkeypatch, areas, causal):
    short, arguments = (
        SparseAttention(layouts.BigBird(seed=1), 1, 100, causal),
        (layouts.BigBird(), 1, 2000, causal),
    )
    long = as_areas(monkeypatch, *arguments) if areas else SparseAttention(*arguments)
    long.load_state_dict(short.state_dict())
    tensors, _ = projections(1, 1, 100, 4)
    assert torch.equal(long(**tensors), short(**tensors))
    expected = SparseAttention(*arguments).layout
    expected[:, :7, :7] = short.layout
    assert torch.equal(long.layout, expected)


def test_a_rule_saves_no_grid_and_refuses_other_numbers(monkeypatch):
    state = SparseAttention(layouts.Window(size=9), 1, 64).state_dict()
    assert [*state] == ["layout_version"]
    SparseAttention(layouts.Window(size=9, block=16), 1, 2**20).load_state_dict(state)
    for layout, message in (
        (layouts.Window(size=8), "size=9, and here it is 8.*=attention.size"),
        (layouts.TopK(), "saved with Window, and here it is TopK with mean_key"),
        (layouts.SlidingWindow(block=64), "attention.mode"),
    ):
        with pytest.raises(ValueError, match=message):
            SparseAttention(layout, 1, 64).load_state_dict(state)
        with monkeypatch.context() as patch:
            patch.setenv("MOE_LAYERS_ALLOW_CHANGES", "attention.size,attention.mode")
            SparseAttention(layout, 1, 64).load_state_dict(state)


def test_a_subclass_that_draws_its_own_grid_is_never_taken_for_areas(monkeypatch):
    class Striped(layouts.SlidingWindow):
        def _draw(self, grid, head):
            super()._draw(grid, head)
            grid[:, ::4] = True

    assert as_areas(monkeypatch, Striped(), 1, 128).layout[0, 7].tolist() == [
        1,
        0,
        0,
        0,
        1,
        0,
        1,
        1,
    ]


def test_documents_are_read_once_per_batch_and_windows_share_their_schedule(monkeypatch):
    def counted(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: calls.append(name) or function(*x))

    def step():
        x = torch.randn(1, 2, 90, 4, requires_grad=True)
        sum(layer(x, x, x, document_ids=ids) for layer in layers).sum().backward()

    kinds = [layouts.Window(size=21), layouts.TopK(block=16, num_blocks=3)] * 3
    layers, calls = [SparseAttention(one, 2, 96, backend="torch") for one in kinds], []
    ids = (torch.arange(90) > 40).long()[None]
    counted(documents, "_read_starts")
    counted(schedule, "_tasks")
    step()
    assert calls == ["_read_starts", "_tasks", "_tasks"]  # for the queries, and for the keys
    ids.numpy()[0, :7] = 5  # which no version counter sees
    step()
    assert calls == ["_read_starts", "_tasks", "_tasks"] * 2


def test_on_a_device_the_first_layer_reads_each_batch_even_from_a_reused_buffer(monkeypatch):
    monkeypatch.setattr(documents, "_is_free_to_compare", lambda tensor: False)
    layers, reads = [torch.nn.Identity() for _ in range(3)], []
    ids = torch.zeros(1, 8)

    def read_in(layer):
        return documents.once_per_batch(ids, "sum", lambda: reads.append(layer) or ids.sum(), layer)

    for batch in (1, 2):
        ids.numpy()[:] = batch  # as a broadcast would
        assert [read_in(layer) for layer in layers] == [8 * batch] * 3
    assert reads == [layers[0]] * 2
    ids.numpy()[:] = 3
    with pytest.raises(RuntimeError, match="overwritten between two layers"):
        read_in(layers[1])


def test_a_module_from_the_meta_device_takes_a_shorter_layout_and_runs_with_none():
    short, (tensors, _) = (
        SparseAttention(layouts.BigBird(seed=1), 2, 256),
        projections(1, 2, 256, 4),
    )
    long = SparseAttention(layouts.BigBird(), 2, 512, device="meta")
    with pytest.raises(ValueError, match="meta device"):
        long(**tensors)
    long.load_state_dict(short.state_dict(), assign=True)
    assert torch.equal(long(**tensors), short(**tensors))
