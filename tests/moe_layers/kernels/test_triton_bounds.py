"""In the interpreter, no kernel touches the guard zones around its buffers, on any tiles."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch

from moe_layers import Losses, MoEConfig, Routing, SparseAttention, layouts
from moe_layers.kernels.ops.combine import combine, spread
from moe_layers.kernels.plans.experts import sort_choices
from moe_layers.kernels.triton_backend import attention, expert_tiles, experts, launch, tuning
from support.accumulators import adding_into_buffers
from support.oldest import oldest_triton
from support.oracle import assert_close, layer_results, make_layer
from support.processes import ROOT, run

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="the kernels run on the GPU here")
GUARD = 1 << 16


@pytest.fixture
def guarded(monkeypatch):
    """Moves each argument between two guard zones, and checks every address that is not masked."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    insides, launched, run_kernel = [], set(), InterpretedFunction.run

    def moved(tensor):
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        room = tensor.new_zeros(GUARD + (length := last + 1 if tensor.numel() else 0) + GUARD)
        room[GUARD : GUARD + length] = tensor.detach().as_strided((length,), (1,))
        start = room.data_ptr() + GUARD * room.itemsize
        insides.append((start, start + length * room.itemsize))
        return room.as_strided(tensor.shape, tensor.stride(), GUARD)

    def run_guarded(kernel, *arguments, **options):
        insides.clear()
        copies = [moved(value) if torch.is_tensor(value) else value for value in arguments]
        run_kernel(kernel, *copies, **options)
        launched.add(kernel.fn.__name__)
        for value, copy in zip(arguments, copies, strict=True):
            if torch.is_tensor(value) and value.is_contiguous():
                value.data.copy_(copy)

    def checking(access, mask_at):
        def checked(builder, pointers, *rest, **options):
            addresses = pointers.data[np.asarray(rest[mask_at].data, bool)]
            inside = sum((start <= addresses) & (addresses < end) for start, end in insides)
            assert inside.all(), "an access outside every buffer"
            return access(builder, pointers, *rest, **options)

        return checked

    monkeypatch.setattr(InterpretedFunction, "run", run_guarded)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(
            InterpreterBuilder, name, checking(getattr(InterpreterBuilder, name), mask_at)
        )
    return launched


def test_the_guard_notices_an_overrun(guarded):
    from moe_layers.kernels.triton_backend.device.reductions import bias_gradient

    with pytest.raises(Exception, match="outside every buffer"):
        bias_gradient[(1, 1)](torch.ones(4, 16), torch.tensor([0, 5]), torch.empty(16), 16, 16, 16)


@pytest.mark.parametrize("width", [6, 131])
def test_the_exchanges_kernels_stay_inside(guarded, width):
    x, slots = torch.randn(19, width), torch.randperm(19 * 3).view(19, 3).int()
    slots[slots >= 40] = -1
    summed = combine("triton", spread("triton", x, slots, 40), slots)
    assert_close({"x": summed}, {"x": x * (slots >= 0).sum(1, keepdim=True)})
    assert guarded == {"spread", "combine"}


def every_candidate():
    """Of every card. Warps, stages and registers change nothing in the interpreter."""
    found = {}
    for kernel, card, rows, width, dtype in itertools.product(
        expert_tiles._SMALL, (0, 80, 90), (1, 999), (1024, 67), (torch.bfloat16, torch.float32)
    ):
        problem = expert_tiles.Problem(kernel, dtype, 1, width, 1024, "")
        for tiles in expert_tiles.candidates(problem, card, rows):
            found[f"{tiles.method}-{tiles.BLOCK_M}x{tiles.BLOCK_N}x{tiles.BLOCK_K}"] = tiles
    return found


PROJECTIONS = {"pointers": {"project_out"}, "tma": {"project_out_persistent"}, "grouped_mm": set()}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tiles", every_candidate().values(), ids=every_candidate())
def test_the_layer_on_every_candidate(guarded, monkeypatch, tiles):
    """With ragged rows and columns, skipped choices, and an idle expert that must not be read."""
    plain = tiles._replace(method=expert_tiles.POINTERS)
    monkeypatch.setattr(
        experts, "candidates", lambda one, *_: [tiles if one.kernel == "project_out" else plain]
    )
    sizes, tokens = (67, 35) if tiles == plain else (272, 64), tiles.BLOCK_M + 30
    config = MoEConfig(*sizes, 4, bias=True, dropout=0.1, routing=Routing(bias=True))
    (x, grad), padding = torch.randn(2, tokens, sizes[0]), torch.rand(tokens) < 0.1
    results = []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        layer = make_layer(dataclasses.replace(config, backend=backend))
        layer.router.bias.data = torch.tensor([2.0, -99, 0, 0])
        layer.experts.w_in.data[1] = layer.experts.w_out.data[1] = torch.nan
        results.append(layer_results(layer, x, grad, padding))
    assert_close(*results)
    assert {name for name in guarded if "project_out" in name} == PROJECTIONS[tiles.method]
    assert len(guarded - PROJECTIONS[tiles.method]) == 11, "all other kernels"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adding_into_a_buffer(guarded, dtype):
    layer, x = make_layer(MoEConfig(67, 35, 3, backend="triton")), torch.randn(45, 67)
    expected = layer_results(layer, x, x)
    buffers = adding_into_buffers(layer, dtype, start=1)
    layer_results(layer, x, x)
    assert_close(buffers, {name: expected[name] + 1 for name in buffers}, torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("tokens", "k", "count", "max_rows"),
    [(1, 1, 1, None), (700, 3, 5, None), (90, 8, 300, 700), (30, 3, 1025, None), (9, 2, 3000, 15)],
)
def test_the_sort_equals_torchs_stable_sort(guarded, monkeypatch, tokens, k, count, max_rows):
    monkeypatch.setattr(experts, "_MOST_SORT_PROGRAMS", 2 if count == 5 else 20)
    chosen = torch.randint(-1, count + count // 4 + 2, (tokens, k))
    chosen[0, 0] += 2**32
    expected = sort_choices(chosen, count, max_rows).with_rows(tokens)
    torch.testing.assert_close(experts.plan(chosen, count, max_rows), expected)
    assert ("place_choices" in guarded) == (count <= 2048)


def test_a_router_with_odd_groups(guarded):
    routing = Routing(score="sigmoid", groups=3, top_groups=2, balancing_bias=True)
    config, results = MoEConfig(8, 8, 15, 3, routing=routing, losses=Losses(z=1)), []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        layer = make_layer(dataclasses.replace(config, backend=backend))
        results.append(layer_results(layer, *torch.randn(2, 70, 8)))
    assert_close(*results)
    assert {"choose", "choose_backward", "balance"} <= guarded


@pytest.mark.parametrize("tiles", [None, attention.Tiles(32, 32, 4, 2)], ids=["default", "block"])
def test_the_attention(guarded, monkeypatch, tiles):
    if tiles:
        monkeypatch.setattr(attention, "_candidates", lambda *_: [tiles])
    q, k, v = (
        torch.randn(2, heads, n, 20, requires_grad=True) for heads, n in ((2, 41), (1, 75), (1, 75))
    )
    extras = {
        "bias": torch.randn(41, 75),
        "document_ids": (torch.arange(75) > 50).long().repeat(2, 1),
    }
    padding, results = torch.rand(2, 75) < 0.2, []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        module = SparseAttention(layouts.Dense(block=32), 2, 96, True, dropout=0.1, backend=backend)
        y = module(q, k, v, padding, **extras)
        results.append(dict(enumerate([y, *torch.autograd.grad(y.square().sum(), (q, k, v))])))
    assert_close(*results)
    assert guarded == {"attend", "attend_backward", "row_dots"}


@pytest.mark.parametrize(
    "layout",
    [layouts.Window(size=60, first_tokens=2, block=16), layouts.TopK(block=16, num_blocks=3)],
    ids=["window", "selected"],
)
def test_the_attention_without_a_grid(guarded, layout):
    q, k, v = (
        torch.randn(1, heads, n, width, requires_grad=True)
        for heads, n, width in ((3, 19, 20), (1, 75, 20), (1, 75, 12))
    )
    padding, results = (torch.arange(75) > 71)[None], []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        y = SparseAttention(layout, 3, 96, dropout=0.1, backend=backend)(q, k, v, padding)
        results.append(dict(enumerate([y, *torch.autograd.grad(y.square().sum(), (q, k, v))])))
    assert_close(*results)
    assert len(guarded) == (5 if isinstance(layout, layouts.TopK) else 3)


def test_tuning_is_bounded_kept_on_disk_and_blind_to_the_token_count(monkeypatch, tmp_path):
    timed = []

    def milliseconds(run):
        timed.append(tiles := run.args[0])
        return tiles.BLOCK_N  # the narrowest wins

    def forward(tokens):
        layer(torch.randn(tokens, 128).half())
        return len(timed)

    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path))
    layer = make_layer(MoEConfig(128, 64, 2, 1, backend="triton"), dtype=torch.half)
    assert forward(40) == 0
    monkeypatch.setenv(tuning.SWITCH, "1")
    assert 2 < (count := forward(40)) <= 2 * tuning.MOST_CANDIDATES
    tuning._remembered.cache_clear()  # as in a new process
    assert forward(77) == count
    winners = [json.loads(file.read_text())["fastest"] for file in tmp_path.glob("*/*.json")]
    assert [tiles[1] for tiles in winners] == [64, 64]
    tuning._remembered.cache_clear()


@pytest.mark.cold
@pytest.mark.slow
def test_all_of_the_above_on_the_oldest_triton():
    others = "not oldest and not tuning"
    done = run(*oldest_triton(), "-m", "pytest", "--cold", "-q", __file__, "-k", others, cwd=ROOT)
    assert "passed" in done.stdout and "skipped" not in done.stdout
