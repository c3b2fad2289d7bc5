"""Sort the choices by expert. Only indices move; the kernels gather the tokens themselves.

T tokens, k choices per token, E experts on this rank, R rows. A row is one choice.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Plan(NamedTuple):
    """Expert e owns rows `offsets[e]:offsets[e + 1]`, in token order. Later rows are unused."""

    choices: Tensor  # [R] int32, each row's index into the flattened [T, k] choices
    offsets: Tensor  # [E + 1] int32
    rows: Tensor  # [T, k] int32, the row of each choice, or -1; [0, k] until `with_rows`

    def tokens(self) -> Tensor:
        """[R] int32, the token of each row."""
        return self.choices // self.rows.shape[1]

    def with_rows(self, tokens: int) -> "Plan":
        if len(self.rows) == tokens:
            return self
        numbers = torch.arange(len(self.choices), device=self.choices.device, dtype=torch.int32)
        numbers.masked_fill_(numbers >= self.offsets[-1], -1)
        rows = numbers.new_full((tokens, self.rows.shape[1]), -1)
        rows.view(-1).scatter_(0, self.choices.long(), numbers)
        return self._replace(rows=rows)

    def by_row(self, per_choice: Tensor) -> Tensor:
        """[T, k] -> [R]"""
        return per_choice.flatten().index_select(0, self.choices)

    def by_choice(self, per_row: Tensor) -> Tensor:
        """[R] -> [T, k], with 0 for a choice without a row. It needs `rows`."""
        return F.pad(per_row, (0, 1))[self.rows]


def sort_choices(experts: Tensor, num_experts: int, max_rows: int | None = None) -> Plan:
    """The plan, without `rows`, for [T, k] choices. One outside `range(num_experts)` is skipped.

    `max_rows` trims R if the caller knows a bound.
    """
    # The remainder sends -1 to the end too.
    labels = experts.flatten().clamp(-1, num_experts).int().remainder_(num_experts + 1)
    sorted_labels, choices = labels.sort(stable=True)
    firsts = torch.arange(num_experts + 1, device=experts.device, dtype=torch.int32)
    offsets = torch.searchsorted(sorted_labels, firsts, out_int32=True)
    return Plan(choices[:max_rows].int(), offsets, offsets.new_empty(0, experts.shape[1]))


def count_per_expert(experts: Tensor, num_experts: int) -> Tensor:
    """Like `bincount`, which would make the host wait for the device."""
    flat = experts.flatten()
    counts = flat.new_zeros(num_experts + 1).scatter_add(0, flat, torch.ones_like(flat))
    return counts[:num_experts]
