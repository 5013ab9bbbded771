"""The rows that hold nothing. Readers skip them, but `datasets` counts them when it takes a slice."""

import csv
import heapq
from collections.abc import Iterator
from pathlib import Path

from sweeper.data.readers.decoding import lines
from sweeper.data.rows import Row


class EmptyRow(Row):
    """An empty line of plain text, or a table's row of empty cells."""


def in_table(rows: Iterator[Row], path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    """Yields a table's rows, with those of empty cells back in their places."""
    yield from heapq.merge(rows, _of_empty_cells(path, encoding, delimiter), key=_line_of)


def _of_empty_cells(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines(path, encoding), delimiter=delimiter)
    is_under_header = False
    for cells in reader:
        if any(cell.strip() for cell in cells):
            is_under_header = True
        elif is_under_header and len(cells) > 1:  # `datasets` too skips a line without any delimiter.
            yield EmptyRow(f"{path}:{reader.line_num}", {})


def _line_of(row: Row) -> int:
    return int(row.place.rpartition(":")[2])
