"""Find, in a failed job's log, the rank that failed first and made the others fail."""

import re
from collections import defaultdict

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
