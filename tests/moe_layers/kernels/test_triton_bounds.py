"""In the interpreter, no kernel touches the guard zones around its buffers, on any tiles."""

import dataclasses
import json

import pytest
import torch

from moe_layers import Capacity, MoEConfig, SparseAttention, layouts
from moe_layers.kernels.triton_backend import attention, expert_tiles, experts, launch, tuning
from support.oracle import assert_close, layer_results, make_layer

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="the kernels run on the GPU here")
GUARD = 1 << 16


@pytest.fixture
def guarded(monkeypatch):
    """Moves each argument between two guard zones, and checks every address that is not masked."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    insides, launched, run = [], set(), InterpretedFunction.run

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
        run(kernel, *copies, **options)
        launched.add(kernel.fn.__name__)
        for value, copy in zip(arguments, copies, strict=True):
            if torch.is_tensor(value) and value.is_contiguous():
                value.data.copy_(copy)

    def checking(access, mask_at):
        def checked(builder, pointers, *rest):
            addresses = pointers.data[rest[mask_at].data.astype(bool)]
            inside = sum((start <= addresses) & (addresses < end) for start, end in insides)
            assert inside.all(), "an access outside every buffer"
            return access(builder, pointers, *rest)

        return checked

    monkeypatch.setattr(InterpretedFunction, "run", run_guarded)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(
            InterpreterBuilder, name, checking(getattr(InterpreterBuilder, name), mask_at)
        )
    return launched


def test_the_guard_notices_an_overrun(guarded):
    from moe_layers.kernels.triton_backend.expert_kernels import sum_rows

    with pytest.raises(Exception, match="outside every buffer"):
        sum_rows[(1, 1)](torch.ones(4, 16), torch.tensor([0, 5]), torch.empty(16), 16, 16, 16)


TILES = {
    (tiles.BLOCK_M, tiles.BLOCK_N, tiles.BLOCK_K): tiles
    for architecture in (0, 80, 90)
    for kernel in expert_tiles._SMALL
    for rows, aligned in ((1, True), (999, True), (999, False))
    for tiles in expert_tiles.candidates(kernel, architecture, torch.half, 1024, rows, aligned)
}


@pytest.mark.parametrize("tiles", TILES.values(), ids=map(str, TILES))
def test_the_layer_on_every_size_of_tile(guarded, monkeypatch, tiles):
    monkeypatch.setattr(experts, "candidates", lambda *_: [tiles])
    config = MoEConfig(67, 35, 3, bias=True, dropout=0.1, capacity=Capacity(0.9), backend="triton")
    x, grad = torch.randn(2, 45, 67)
    padding, results = torch.rand(45) < 0.2, []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        layer = make_layer(dataclasses.replace(config, backend=backend))
        results.append(layer_results(layer, x, grad, padding))
    assert_close(*results)
    assert len(guarded) == 8, "the router's two kernels and the experts' six"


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
    assert guarded == {"attend", "attend_backward"}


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
