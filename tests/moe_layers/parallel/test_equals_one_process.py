"""No layout changes a gradient."""

import dataclasses

import pytest
import torch

from moe_layers import Capacity, Exchange, Losses, MoEConfig, Routing
from support import parallel_cases
from support.layouts import LAYOUTS, on_every_layout, share
from support.oracle import assert_close, assert_same_bits, make_layer, relative_error
from support.routings import DETERMINISTIC, RANDOM

CONFIG = MoEConfig(
    11, 12, 8, 3, bias=True, routing=Routing(bias=True), losses=Losses(balance=0.1, z=0.01)
)


def check(ranks, size, expert, tensor, config=CONFIG, **options):
    found = ranks[size].train(config, (expert, tensor), **options)
    alone = {k: v for k, v in options.items() if k not in ("ddp", "sync_often", "recompute")}
    expected = parallel_cases.train(config, data=size // tensor, **alone)
    for rank, result in enumerate(found):

        def mine(kind, rank=rank):
            return share(expected[kind], rank, expert, tensor, config.gated)

        assert_same_bits({k: result["start"][k] for k in mine("start")}, mine("start"))
        assert_close(result["gradients"], mine("gradients"))
        assert_close(result["weights"], mine("weights"))
        assert result["norm"].item() == pytest.approx(expected["norm"].item(), rel=2e-5)
        assert torch.equal(result["norm"], found[0]["norm"])
        replica, first = found[rank % (expert * tensor)]["weights"], found[0]["weights"]
        assert_same_bits(
            result["weights"], {k: (replica if "experts." in k else first)[k] for k in first}
        )
    return found


@on_every_layout
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_gradients_match_and_replicas_stay_equal_for_10_steps(ranks, size, expert, tensor, backend):
    check(ranks, size, expert, tensor, dataclasses.replace(CONFIG, backend=backend), steps=10)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_with_the_triton_kernels(ranks):
    check(ranks, 4, 2, 2, dataclasses.replace(CONFIG, backend="triton"), tokens=(9, 0))


@on_every_layout
@pytest.mark.parametrize(
    "options",
    [
        {"ddp": True, "accumulate": 2, "steps": 3},
        {"sync_often": True, "accumulate": 3},
        {"recompute": True},
        {"tokens": (17, 0, 0, 1), "steps": 3},
        {"config": dataclasses.replace(CONFIG, activation="gelu", capacity=Capacity(0.8))},
        {"config": dataclasses.replace(CONFIG, top_k=1), "prepare": "all_to_expert_0"},
        {"config": dataclasses.replace(CONFIG, top_k=8, bias=False)},
        {"config": dataclasses.replace(CONFIG, losses=Losses(balance=1)), "task_weight": 0},
        {"config": dataclasses.replace(CONFIG, losses=Losses(balance=0, z=1)), "task_weight": 0},
    ],
    ids=[
        "beside DDP", "synced after each microbatch", "recompute", "ranks without tokens",
        "capacity", "every token to one expert", "every expert", "balance loss alone",
        "z loss alone",
    ],
)  # fmt: skip
def test_other_ways_to_train(ranks, size, expert, tensor, options):
    check(ranks, size, expert, tensor, **options)


@pytest.mark.parametrize(
    "exchange",
    [Exchange(chunks=3), Exchange(ranks_per_node=2), Exchange(chunks=16, ranks_per_node=2)],
    ids=str,
)
@pytest.mark.parametrize(("expert", "tensor"), [(4, 1), (2, 2)])
def test_chunks_and_two_levels_change_nothing(ranks, expert, tensor, exchange):
    config = dataclasses.replace(CONFIG, exchange=exchange)
    check(ranks, 4, expert, tensor, config, tokens=(23, 0, 14, 2), ddp=True, steps=2)


def test_tensor_ranks_drop_the_units_that_one_process_drops(ranks):
    check(ranks, 2, 1, 2, dataclasses.replace(CONFIG, dropout=0.3))


@pytest.mark.parametrize("layout", ["data 2", "expert 4", "expert 2 x tensor 2"])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_routing_options_beside_ddp(ranks, name, layout):
    check(ranks, *LAYOUTS[layout], DETERMINISTIC[name], steps=4, accumulate=2, ddp=True)


@pytest.mark.parametrize("name", RANDOM)
def test_ranks_that_hold_the_same_tokens_draw_the_same_noise(ranks, name):
    first, second = ranks[2].noisy_outputs(RANDOM[name])
    assert_same_bits(first, second)
    torch.manual_seed(0)
    layer, x = make_layer(RANDOM[name]), torch.randn(40, 12)
    torch.manual_seed(0)
    assert relative_error(first["hidden"], layer(x).hidden) < 2e-5


def test_the_global_loss_is_the_balance_loss_of_all_ranks_tokens(ranks):
    batches, config = torch.randn(2, 20, 11), dataclasses.replace(CONFIG, losses=Losses(balance=1))
    found = ranks[2].global_loss_gradient(
        dataclasses.replace(config, losses=Losses(balance=0, global_batch=1)), batches
    )
    torch.manual_seed(0)
    (layer := make_layer(config))(batches).aux_loss.backward()
    assert relative_error(found[0], layer.router.weight.grad) < 2e-5
