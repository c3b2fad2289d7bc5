"""The exchange's copies and sums, against loops."""

import pytest
import torch

from moe_layers.kernels import select
from moe_layers.kernels.cpp_backend import combine as cpp
from moe_layers.kernels.ops.combine import choose_backend, combine, spread
from support.backends import on_every_backend


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tokens_reach_their_rows_and_rows_are_summed_in_fp32(backend, device, dtype):
    for tokens, per_token, width, rows in (
        (150, 3, 259, 300), (200, 8, 6, 700), (9, 1, 128, 9), (5, 2, 16, 0), (0, 2, 16, 0),
    ):  # fmt: skip
        slots = torch.randperm(tokens * per_token).view(tokens, per_token).int()
        slots[slots >= rows] = -1
        # Sums of these are exact in fp32, and not in a half type. The stride is not the width.
        x, per_row = (
            torch.randint(-250, 250, (width, count)).T * 2.0 ** torch.randint(3, (count, 1))
            for count in (tokens, rows)
        )
        per_row[:1] = torch.nan  # it must reach its own token alone
        copies, sums = torch.zeros(rows, width), torch.zeros(tokens, width)
        for token, slot in (slots >= 0).nonzero().tolist():
            copies[slots[token, slot]] = x[token]
            sums[token] += per_row[slots[token, slot]]
        found = (
            spread(backend, x.to(device, dtype), slots.to(device), rows + 3)[:rows].cpu(),
            combine(backend, per_row.to(device, dtype), slots.to(device)).cpu(),
        )
        expected = copies.to(dtype), sums.to(dtype)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_auto_leaves_a_kernel_that_fails_its_self_check(monkeypatch):
    for name, empty in (("_chosen", {}), ("_warned", set()), ("failures", {})):
        monkeypatch.setattr(select, name, empty)
    assert choose_backend("auto", torch.device("cpu"), torch.float32, 8, 2) == "cpp"
    real = cpp.combine
    monkeypatch.setattr(cpp, "combine", lambda rows, slots: real(rows, slots[:, 1:].contiguous()))
    with pytest.warns(RuntimeWarning, match="self-check"):
        assert choose_backend("auto", torch.device("cpu"), torch.float32, 8, 3) == "torch"
