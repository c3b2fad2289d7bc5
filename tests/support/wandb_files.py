"""Reads back what an offline Weights & Biases run would upload."""

import json
import struct
from pathlib import Path

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# A LevelDB log after a 7-byte signature: blocks of chunks, each with checksum, length and kind.
_SIGNATURE, _BLOCK, _CHUNK = 7, 1 << 15, struct.Struct("<IHB")
_ENDS_A_RECORD = (1, 4)


def records(folder):
    """Those of each launch under `folder`, the earliest launch first."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).rglob("*.wandb"), key=lambda one: one.stat().st_mtime_ns):
        content, at, record = path.read_bytes(), _SIGNATURE, b""
        while at < len(content):
            if (room := -at % _BLOCK) < _CHUNK.size:
                at += room
            _, length, kind = _CHUNK.unpack_from(content, at)
            at += _CHUNK.size + length
            record += content[at - length : at]
            if kind in _ENDS_A_RECORD:
                yield Record.FromString(record)
                record = b""


def runs(folder):
    """The distinct (entity, project, id) under `folder`."""
    started = (one.run for one in records(folder) if one.HasField("run"))
    return {(run.entity, run.project, run.run_id) for run in started}


def history(folder):
    """{step: {name: value}}, over all launches."""
    steps = {}
    for row in (one.history for one in records(folder) if one.HasField("history")):
        values = {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in row.item}
        steps.setdefault(row.step.num, {}).update(values)
    return steps
