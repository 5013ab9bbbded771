"""Makes rows of a table's records: finds the header among the first of them, or else numbers the columns."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sweeper.data.rows.row import Missing, Recognises, Row, column_key
from sweeper.errors import InputError

HEADER_WITHIN = 20  # records. A title or a blank line may come first.


class Record(NamedTuple):
    line: int  # the one that it starts on
    cells: list[str]


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def rows_of(name: str, records: Iterable[Record], recognises: Recognises | None, is_ragged: bool) -> Iterator[Row]:
    """Yields a table's rows. If it `is_ragged`, as a spreadsheet is, a record may have any number of cells.

    Without `recognises` it has no header, and its columns are named by their places from 0.
    """
    remaining = (record for record in records if count_filled(record.cells))
    first_records = list(itertools.islice(remaining, HEADER_WITHIN))
    if not first_records:
        return
    if recognises is None:
        width = statistics.mode(len(record.cells) for record in first_records)
        header = [str(place) for place in range(width)]
        extent = f"in a table of {width} columns"
    else:
        position = _header_position(first_records, recognises)
        header = first_records[position].cells
        width = _named_width(first_records[position], name)
        first_records = first_records[position + 1 :]
        extent = f"under a header of {len(header)}"
    for line, cells in itertools.chain(first_records, remaining):
        if recognises and cells == header and width > 1:  # files joined with cat
            continue
        if is_ragged:
            cells = cells + [""] * (width - len(cells))
        elif count_filled(cells[len(header) :]):
            raise InputError(
                f"{name}:{line}: {len(cells)} cells {extent}. Put quotes around a cell that holds the delimiter."
            )
        yield Row(f"{name}:{line}", _fields(header, cells))


def _header_position(records: list[Record], recognises: Recognises) -> int:
    """Returns the first record that is recognised, or else the first with several cells, or else the very first."""
    for index, record in enumerate(records):
        if recognises(record.cells):
            return index
    for index, record in enumerate(records):
        if count_filled(record.cells) > 1:
            return index
    return 0


def _named_width(header: Record, name: str) -> int:
    """Returns the number of columns up to the last that has a name. Refuses two of the same name."""
    keys = [column_key(cell) for cell in header.cells]
    for key in keys:
        if key and keys.count(key) > 1:
            raise InputError(
                f"{name}:{header.line}: two columns are named {key}. Rename one.\n"
                "  If the header is missing, write under data: header: false"
            )
    return max(index for index, key in enumerate(keys) if key) + 1


def _fields(header: list[str], cells: list[str]) -> dict[str, str]:
    fields = {}
    for title, cell in zip(header, cells, strict=False):
        if title:
            fields[title.strip()] = cell if cell.strip() else Missing(cell)
    return fields
