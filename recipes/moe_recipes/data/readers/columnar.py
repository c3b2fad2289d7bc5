"""Corpora in Parquet and Arrow: one column, a few rows at a time."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from moe_layers.options import ConfigError, suggest
from moe_recipes.text_files import Progress

_ROWS = 128  # each may hold a book
_BUFFER = 1 << 20  # without one, a row group's column is read whole
# The types that hold text, and those that give its bytes. Old writers store text as binary.
_BINARY = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}
_BINARY |= {kind: kind for kind in (*_BINARY.values(), pa.null())}

Steps = tuple[str, ...]  # the names that lead to a column, through structs
Batches = Iterator[tuple[Any, Steps, float]]  # each with the part of the file that it completes


def column_texts(
    path: Path, format: str, column: str, key: str, progress: Progress
) -> Iterator[str]:
    """Yield a column of each row, and "" for a null.

    Args:
        path: the file.
        format: "parquet", or "arrow" for both its file and its stream format.
        column: its name, or a dotted path to it, such as `translation.en`.
        key: the recipe's key that names the column.
        progress: is told of the file's bytes.
    """
    read, row, told = _parquet if format == "parquet" else _arrow, 0, 0
    if not (size := path.stat().st_size):
        return
    try:
        for batch, steps, part in read(path, column, key):
            for start in range(0, len(batch), _ROWS):
                for value in _values(batch.slice(start, _ROWS), steps):
                    row += 1
                    text = value.decode() if value else ""
                    yield text.replace("\r\n", "\n").replace("\r", "\n")
            progress(int(part * size) - told)
            told = int(part * size)
    except UnicodeDecodeError:
        raise ConfigError(f"row {row}: {column!r} is not UTF-8: mend or remove the row") from None
    except (pa.ArrowException, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"it is damaged, cut short or not {format.title()} ({reason}): copy it again, or "
            "check data.format"
        ) from None


def _parquet(path: Path, column: str, key: str) -> Batches:
    options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as raw, parquet.ParquetFile(raw, **options) as file:
        steps, rows = _find(file.schema_arrow, column, key), 0
        for batch in file.iter_batches(_ROWS, columns=[column], use_threads=False):
            rows += len(batch)
            yield batch, steps, rows / (file.metadata.num_rows or 1)


def _arrow(path: Path, column: str, key: str) -> Batches:
    """The file is mapped, so other columns are never read."""
    with pa.memory_map(bytes(path)) as file:
        is_stream = file.read_at(6, 0) != b"ARROW1"
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        steps = _find(schema := open_reader(file).schema, column, key)
        file.seek(0)
        wanted = pa.ipc.IpcReadOptions(included_fields=schema.get_all_field_indices(steps[0]))
        reader = open_reader(file, options=wanted)
        if is_stream:
            yield from ((batch, steps, file.tell() / file.size()) for batch in reader)
            if file.tell() < file.size():  # as after `cat`: pyarrow ends with the first stream
                raise pa.ArrowInvalid("more follows the end of its stream")
        else:
            for at in range(count := reader.num_record_batches):
                yield reader.get_batch(at), steps, (at + 1) / count


def _leaves(fields: Iterable[Any], above: Steps = ()) -> Iterator[tuple[Steps, Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field.type


def _find(schema: Any, column: str, key: str) -> Steps:
    by_path = collections.defaultdict(list)
    for steps, kind in _leaves(schema):
        by_path[".".join(steps)].append((steps, kind))
    if column not in by_path:
        raise ConfigError(f"it has no column {column!r}: set {key}; {suggest(column, by_path)}")
    (steps, kind), *others = by_path[column]
    if others:
        raise ConfigError(f"it has two columns {column!r}: rename one")
    if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in [*_BINARY]:
        raise ConfigError(
            f"its column {column!r} holds {kind}, not text: set {key} to a column of strings"
        )
    return steps


def _values(batch: Any, steps: Steps) -> list[bytes | None]:
    """As bytes, so that the row which is not UTF-8 can be named."""
    array = batch.column(steps[0])
    for name in steps[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # with its parent's nulls
    if not pa.types.is_dictionary(array.type):
        return _bytes_of(array)
    entries, places = array.dictionary, array.indices.to_pylist()
    if any(not 0 <= place < len(entries) for place in places if place is not None):
        raise pa.ArrowInvalid("an index lies outside its dictionary")
    return [None if at is None else _bytes_of(entries.slice(at, 1))[0] for at in places]


def _bytes_of(array: Any) -> list[bytes | None]:
    raw = array.view(_BINARY[array.type])
    raw.validate(full=True)  # a damaged offset would point anywhere
    return list(raw.to_pylist())
