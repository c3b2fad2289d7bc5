"""A stable counting sort of the choices by expert, which writes a whole `Plan`.

Each program takes `span` neighbouring choices, BLOCK at a time, in both kernels.
"""

import triton
import triton.language as tl


@triton.jit
def _one_hot(
    experts: tl.tensor, at: tl.tensor, end: tl.tensor, E: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """[choices, LANES]. A skipped choice has zeros alone."""
    chosen = tl.load(experts + at, mask=at < end, other=-1)
    chosen = tl.where((chosen >= 0) & (chosen < E), chosen, -1).to(tl.int32)
    return (chosen[:, None] == tl.arange(0, LANES)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["num_choices", "span"])
def count_choices(
    experts: tl.tensor, counts: tl.tensor, num_choices: tl.int32, span: tl.int32,
    E: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """counts[program, expert] = how many of the program's choices name the expert."""
    start = tl.program_id(0) * span
    end = start + tl.minimum(span, num_choices - start)
    found = tl.zeros((BLOCK, LANES), tl.int32)
    for first in range(start, end, BLOCK):
        found += _one_hot(experts, first + tl.arange(0, BLOCK), end, E, LANES)
    tl.store(counts + tl.program_id(0) * LANES + tl.arange(0, LANES), tl.sum(found, 0))


@triton.jit(do_not_specialize=["num_choices", "span", "num_rows"])
def place_choices(
    experts: tl.tensor, counts: tl.tensor, choices: tl.tensor, offsets: tl.tensor, rows: tl.tensor,
    num_choices: tl.int32, span: tl.int32, num_rows: tl.int32,
    E: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Every program adds up the table of counts for itself, which saves a launch."""
    program, lanes = tl.program_id(0), tl.arange(0, LANES)
    totals, earlier = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for top in range(0, tl.num_programs(0), BLOCK):
        others = top + tl.arange(0, BLOCK)[:, None]
        table = tl.load(
            counts + others * LANES + lanes[None, :], mask=others < tl.num_programs(0), other=0
        )
        totals += tl.sum(table, 0)
        earlier += tl.sum(tl.where(others < program, table, 0), 0)
    starts, used = tl.cumsum(totals, 0) - totals, tl.sum(totals)
    if program == 0:
        tl.store(offsets + lanes, starts, mask=lanes < E)
        tl.store(offsets + E, used)

    start = program * span
    end = start + tl.minimum(span, num_choices - start)
    next_rows, next_unused = starts + earlier, used + (start - tl.sum(earlier))
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        wants = _one_hot(experts, at, end, E, LANES)
        # One more than the choice's row, and 0 if it is skipped.
        place = tl.sum(wants * (next_rows[None, :] + tl.cumsum(wants, 0)), 1)
        skipped = (place == 0).to(tl.int32)
        row = tl.where(place == 0, next_unused + tl.cumsum(skipped, 0), place) - 1
        tl.store(rows + at, place - 1, mask=at < end)
        tl.store(choices + row, at, mask=(at < end) & (row < num_rows))
        next_rows += tl.sum(wants, 0)
        next_unused += tl.sum(skipped)
