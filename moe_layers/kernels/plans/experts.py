"""Sort the choices by expert. Only indices move; the kernels gather the tokens themselves.

T tokens, k choices per token, E experts on this rank, R rows. A row is one choice.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Plan(NamedTuple):
    """Expert e owns rows `offsets[e]:offsets[e + 1]`, in token order. Later rows are unused."""

    tokens: Tensor  # [R] int32, the token of each row
    offsets: Tensor  # [E + 1] int32
    rows: Tensor  # [T, k] int32, the row of each choice, or -1

    @staticmethod
    def of(choices: Tensor, offsets: Tensor, tokens: int, k: int, with_rows: bool = True) -> "Plan":
        """From what `sort_choices` returned, which is all that backward needs to keep."""
        if not with_rows:  # for a kernel that does not look at them
            return Plan(choices // k, offsets, choices)
        numbers = torch.arange(len(choices), device=choices.device, dtype=torch.int32)
        numbers.masked_fill_(numbers >= offsets[-1], -1)
        rows = numbers.new_full((tokens * k,), -1).scatter_(0, choices.long(), numbers)
        return Plan(choices // k, offsets, rows.view(tokens, k))


def sort_choices(
    experts: Tensor, num_experts: int, max_rows: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's index into `experts.flatten()`, and the `offsets` of a `Plan`.

    Choices of `num_experts` get no row. `max_rows` trims R if the caller knows a bound.
    """
    if experts.numel() >= 2**31:
        raise ValueError(
            f"tokens x top_k = {experts.numel()} in one call is not allowed: "
            "use a smaller batch, with fewer than 2**31"
        )
    sorted_experts, choices = experts.flatten().int().sort(stable=True)
    labels = torch.arange(num_experts + 1, device=experts.device, dtype=torch.int32)
    offsets = torch.searchsorted(sorted_experts, labels, out_int32=True)
    return choices[:max_rows].int(), offsets
