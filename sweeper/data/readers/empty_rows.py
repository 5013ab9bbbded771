"""Finds the rows that hold nothing. Readers skip them, but `datasets` counts them when it takes a slice."""

import csv
import heapq
from collections.abc import Iterator
from pathlib import Path

from sweeper.data.readers.decoding import lines
from sweeper.data.rows.row import Row


class EmptyRow(Row):
    """Stands for an empty line of plain text, or a table's row of empty cells."""


def in_table(rows: Iterator[Row], path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    """Yields a table's rows, with those of empty cells back in their places."""
    first = next(rows, None)
    if first is None:
        return
    empty = _of_empty_cells(path, encoding, delimiter, _line_of(first))
    yield from heapq.merge([first], rows, empty, key=_line_of)


def _of_empty_cells(path: Path, encoding: str, delimiter: str, first_line: int) -> list[Row]:
    """Returns the empty rows under the header, which is the last filled row before `first_line`."""
    reader = csv.reader(lines(path, encoding), delimiter=delimiter)
    empty: list[Row] = []
    for cells in reader:
        is_filled = any(cell.strip() for cell in cells)
        if is_filled and reader.line_num < first_line:
            empty.clear()
        elif not is_filled and len(cells) > 1:  # `datasets` too skips a line without any delimiter.
            empty.append(EmptyRow(f"{path}:{reader.line_num}", {}))
    return empty


def _line_of(row: Row) -> int:
    return int(row.place.rpartition(":")[2])
