"""Find, in a failed job's log, the rank that failed first and made the others fail."""

import re
from collections import defaultdict
from pathlib import Path

from moe_recipes.recipe.schema import Recipe

_ERROR_LINES = 30
OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|MemoryError|bad_alloc|CUDA.* out of memory"
)
_OF_RANK = re.compile(r"\[default(?P<rank>\d+)\]:(?P<mark>\[rank\d+\]: ?)?(?P<text>.*)")
_LOST_A_PEER = re.compile(
    r"Connection (reset|closed)|Broken pipe|remote process exited|gloo/transport"
)
# From torchrun's own report. It ends the survivors with SIGTERM, 15.
_DIED = re.compile(r"local_rank: (\d+)\)\s+exitcode\s*: (?!-15\b)(-?\d+)")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Interrupt)\b|.*: error: ")
_LOG_RECORD = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \| ")


def _traceback_last(lines: list[re.Match[str]]) -> list[str]:
    """torchrun relays stdout and stderr apart, so earlier output can land in or after a traceback.

    Once the ranks have met, torch marks each line of a traceback with "[rankN]:".
    """
    if any(line["mark"] and _EXCEPTION.match(line["text"]) for line in lines):
        return [line["text"] for line in sorted(lines, key=lambda line: bool(line["mark"]))]
    return sorted((line["text"] for line in lines), key=lambda text: not _LOG_RECORD.match(text))


def first_failure(log: list[str]) -> tuple[str | None, list[str]]:
    """Return who failed, as "rank N" or None without torchrun, and its lines up to its error."""
    lines = defaultdict(list)
    for line in log:
        if match := _OF_RANK.match(line):
            lines[int(match["rank"])].append(match)
    statuses = {int(rank): int(status) for rank, status in _DIED.findall("\n".join(log))}
    if not statuses:
        return None, log

    def is_victim(rank: int) -> bool:
        return any(_LOST_A_PEER.search(line["text"]) for line in lines[rank])

    rank = min(statuses, key=lambda rank: (is_victim(rank), rank))
    own = _traceback_last(lines[rank])
    errors = [number for number, line in enumerate(own) if _EXCEPTION.match(line)]
    if not errors:
        status = statuses[rank]
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"rank {rank}", [*(line["text"] for line in lines[rank]), f"rank {rank} {how}"]
    # What follows a message is noise from shutting down, which torch marks with "[W".
    message = [line for line in own[errors[-1] :] if line.strip() and "[W" not in line]
    return f"rank {rank}", own[: errors[-1]] + message


def report(log: list[str], status: int, recipe: Recipe, path: Path, if_out_of_memory: str) -> str:
    """Return the message for a failed job. Its cause comes last.

    Args:
        log: the lines that the job printed.
        status: its exit status; negative for a signal.
        recipe: the run.
        path: where the log is.
        if_out_of_memory: the estimate and the remedy, for an allocator's error.
    """
    who, lines = first_failure(log)
    errors = [line for line in lines if _EXCEPTION.match(line) or line.lstrip().startswith("what(")]
    if errors and OUT_OF_MEMORY.search(errors[-1]):
        return f"error: {who or recipe.host} ran out of memory (see {path}). {if_out_of_memory}"
    if status < 0:
        killed = recipe.host if recipe.parallel.ranks == 1 else "torchrun"
        lines = [*lines, f"{killed} was killed by signal {-status}"]
    head = f"error: {who or recipe.host} failed. From {path}:"
    if lines and lines[-1].endswith("killed by signal 9") and if_out_of_memory:
        head = f"Linux kills a process when memory runs out. {if_out_of_memory}\n{head}"
    return "\n".join([head, *lines[-_ERROR_LINES:]])
