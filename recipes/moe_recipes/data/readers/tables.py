"""Corpora in CSV and TSV: one column of each row."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from moe_layers.options import ConfigError, suggest

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**31 - 1  # a cell may hold a book
_QUOTED_CELL = re.compile(r'(?:^|\t)"(?:[^"]*"")+[^"]*"(?:\t|$)')
_IF_QUOTED = "If its cells are quoted, set data.format=csv"

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line


def csv_texts(lines: Iterable[str], column: str, key: str) -> Iterator[str]:
    """Yield a column of a table whose cells may be quoted, and "" for a blank row.

    Args:
        lines: the file's. The first one shows the delimiter.
        column: its name in the header; or its number from 1, in a table without a header.
        key: the recipe's key that names the column.
    """
    remedy = "put quotes around a cell that holds the delimiter"
    return _column(_quoted_rows(iter(lines), column), column, key, remedy)


def tsv_texts(lines: Iterator[str], column: str, key: str, stated: bool) -> Iterator[str]:
    """Like `csv_texts`, for cells between tabs, in which a quote is text.

    Unless the recipe has `stated` this format, a quoted header makes it a CSV file, and any other
    cell that looks quoted is refused.
    """
    lines = itertools.chain([first := next(lines, "")], lines)
    if not stated and not column.isdecimal() and f'"{column}"' in first.split("\t"):
        return csv_texts(lines, column, key)
    return _column(_plain_rows(lines, stated), column, key, f"mend or remove it. {_IF_QUOTED}")


def has_header(beginning: str, column: str) -> bool:
    """Return whether a text's first line names `column` among others, above a row as wide."""
    lines = io.StringIO(beginning).readlines()
    for delimiter in _DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter)
        header, row = next(rows, []), next(rows, [])
        if 1 < len(header) == len(row) and column.casefold() in map(str.casefold, header):
            return not column.isdecimal()
    return False


def _quoted_rows(lines: Iterator[str], column: str) -> Rows:
    csv.field_size_limit(_LONGEST_CELL)
    begun = []
    for line in lines:
        begun.append(line)
        if line.strip():
            break

    def fitness(delimiter: str) -> tuple[bool, int]:
        cells = next(csv.reader(begun[-1:], delimiter=delimiter, skipinitialspace=True), [])
        return column.casefold() in [cell.strip().casefold() for cell in cells], len(cells)

    delimiter = max(_DELIMITERS, key=fitness)
    rows = csv.reader(
        (line + "\n" for line in itertools.chain(begun, lines)),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in "".join(begun) and not column.isdecimal(),
        strict=True,
    )
    number = 1
    try:
        for row in rows:
            yield number, row
            number = rows.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"the row at line {number} is not CSV ({error}): close its quotes, and double those "
            "inside a cell"
        ) from None


def _plain_rows(lines: Iterable[str], stated: bool) -> Rows:
    for number, line in enumerate(lines, start=1):
        if not stated and '"' in line and _QUOTED_CELL.search(line):
            raise ConfigError(
                f"line {number} has quotes around a cell. {_IF_QUOTED}; "
                "if the quotes are text, data.format=tsv"
            )
        yield number, line.split("\t")


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def _column(rows: Rows, column: str, key: str, remedy: str) -> Iterator[str]:
    start, first = next((one for one in rows if not _is_blank(one[1])), (0, []))
    if not first:
        return
    names = [name.strip() for name in first]
    # pandas names columns 0, 1, ... by default.
    counted = [name for name in names if name] == [*map(str, range(sum(map(bool, names))))]
    has_header = counted or not column.isdecimal()
    if column not in names:
        column = next((name for name in names if name.casefold() == column.casefold()), column)
    if has_header and names.count(column) == 1:
        place = names.index(column)
    elif not has_header and 1 <= int(column[:9]) <= len(first):
        yield first[place := int(column) - 1]
    else:
        raise _no_such_column(names, start, column, key)
    for number, row in rows:
        if _is_blank(row) or (has_header and row == first):  # `cat` repeats the header
            yield ""
        elif len(row) <= place or not _is_blank(row[len(first) :] + first[len(row) :]):
            raise ConfigError(
                f"line {number} has {len(row)} columns, and line {start} has {len(first)}: {remedy}"
            )
        else:
            yield row[place]


def _no_such_column(names: list[str], line: int, column: str, key: str) -> ConfigError:
    if names.count(column) > 1:
        return ConfigError(f"line {line} names two columns {column!r}: rename one")
    return ConfigError(
        f"it is a table, and its header in line {line} has no column {column!r}: set {key} "
        f"({suggest(column, [name[:40] for name in names if name])}), or remove the lines above "
        f"the header. Without a header, set the column's number, from 1 to {len(names)}. "
        "data.format=csv takes any usual delimiter, and data.format=text reads the file as it is"
    )
