"""The saved layout, bad input, and the choice of a back end."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from moe_layers import SparseAttention, layouts
from moe_layers.kernels import select
from moe_layers.kernels.cpp_backend import attention as cpp
from support.attention_oracle import expected_results, found_results, projections
from support.oracle import assert_close
from support.ranks import Ranks


def bigbird(seed=0, **options):
    return SparseAttention(
        layouts.BigBird(seed=seed, different_layout_per_head=True), 4, 256, **options
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda module, other: module.load_state_dict(other.state_dict()),
        lambda module, other: module.load_state_dict(other.state_dict(), assign=True),
        lambda module, other: module.layout.data.copy_(other.layout),
        lambda module, other: setattr(module, "layout", other.layout),
    ],
    ids=["load", "assign", "edit", "replace"],
)
def test_a_loaded_layout_wins_and_nothing_is_stale(change):
    module, other, (tensors, grad) = bigbird(0), bigbird(1), projections(1, 4, 200, 4)
    with torch.inference_mode():
        before = module(**tensors)
    twin = copy.deepcopy(module)
    found_results(module, tensors, grad)
    change(module, other)
    assert_close(found_results(module, tensors, grad), expected_results(other, tensors, grad))
    assert torch.equal(twin(**tensors), before)
    assert not torch.equal(module(**tensors), before)
    assert list(module.bfloat16().state_dict()) == ["layout", "layout_version"]
    assert module.layout.dtype == torch.bool


def test_ranks_seeded_differently_agree_and_a_tensor_rank_takes_its_own_heads():
    tensors, _ = projections(1, 4, 200, 4)
    with Ranks(2, "support.parallel_cases") as ranks:
        found = ranks.attend_with_own_heads(bigbird().pattern, tensors)
    assert all(torch.equal(layout, bigbird().layout) for layout, _ in found)
    assert torch.equal(torch.cat([out for _, out in found], 1), bigbird()(**tensors))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda a, x: a(*[torch.ones(1, 4, 257, 8)] * 3),
            r"257 tokens: raise max_seq_length \(256\)",
        ),
        (
            lambda a, x: a(
                *[torch.ones(1, 4, 300, 8)] * 3, document_ids=torch.arange(300)[None] > 9
            ),
            "a document has 290",
        ),
        (lambda a, x: a(x, x, x, torch.ones(5, 2).bool()), r"key_padding_mask .* \[2, 5\]"),
        (lambda a, x: a(x, x, x, torch.ones(2, 5)), "key_padding_mask is torch.float32"),
        (lambda a, x: a(x, x, x, bias=torch.ones(3, 5)), r"bias .* \[2, 4, 5, 5\]"),
        (lambda a, x: a(x, x, x, document_ids=torch.ones(5).long()), "document_ids"),
        (lambda a, x: a(x[0], x[0], x[0]), "batch, heads, length, head_dim"),
        (lambda a, x: a(x[:, :2], x[:, :2], x[:, :2]), "q has 2 heads: pass num_heads=4"),
        (lambda a, x: a(x, x[:, :3], x[:, :3]), "must divide"),
        (lambda a, x: a(x, x[:, :, :3], x[:, :, :3]), "as many keys as queries"),
        (lambda a, x: a(x, x.half(), x), "dtypes"),
        (lambda a, x: a(*[torch.ones(1, 4, 2, 257)] * 3), "head_dim of 1 to 256"),
        (
            lambda a, x: a.load_state_dict({"layout": a.layout.repeat(1, 2, 2)}),
            "at least its max_seq_length",
        ),
        (
            lambda a, x: SparseAttention(layouts.SlidingWindow(), 4, 64, causal=False),
            "unidirectional",
        ),
        (lambda a, x: a.load_state_dict(bigbird(causal=True).state_dict()), "causal=True"),
        (
            lambda a, x: a.load_state_dict(
                SparseAttention(layouts.Dense(block=32), 4, 512).state_dict()
            ),
            "block=32",
        ),
        (
            lambda a, x: setattr(a, "layout", a.layout[:, :2]) or a(x, x, x),
            r"must be \[1 or 4, 16, 16\]",
        ),
        (lambda a, x: SparseAttention("bigbird", 4, 64), "moe_layers.layouts"),
        (lambda a, x: bigbird(dropout=1), "SparseAttention.dropout=1"),
    ],
)
def test_errors_say_what_to_change(call, message):
    with pytest.raises(ValueError, match=message):
        call(bigbird(), torch.ones(2, 4, 5, 8))


def test_auto_takes_cpp_and_falls_back_from_a_wrong_kernel(monkeypatch):
    def chosen():
        monkeypatch.setattr(select, "_chosen", {})
        bigbird()(**projections(1, 4, 20, 8)[0])
        return set(select._chosen.values())

    monkeypatch.setattr(select, "_warned", set())
    assert chosen() == {"cpp"}
    monkeypatch.setattr(
        cpp, "backward", lambda work, *rest: (rest[-1].zero_(), (work.k, work.v))[1]
    )
    with pytest.warns(RuntimeWarning, match="self-check is off"):
        assert chosen() == {"torch"}


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.999)}])
def test_an_average_of_weights_and_buffers_leaves_the_layout_alone(options):
    model = torch.nn.ModuleList([bigbird(), torch.nn.Linear(1, 1, bias=False)])
    average = AveragedModel(model, use_buffers=True, **options)
    for weight in (1.0, 2.0, 3.0):
        model[1].weight.data.fill_(weight)
        average.update_parameters(model)
    assert average.module[1].weight.item() == pytest.approx(1.002999 if options else 2)
    assert torch.equal(average.state_dict()["module.0.layout"], bigbird().layout)
