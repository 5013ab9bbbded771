"""Reads plain text, with one row for each line."""

from collections.abc import Iterator

from sweeper.data.readers import decoding
from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.empty_rows import EmptyRow
from sweeper.data.rows.row import Row


def read_lines(file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(decoding.lines(file.path, file.encoding), start=1):
        place = f"{file.path}:{number}"
        if line.strip():
            yield Row(place, {"text": line.rstrip("\n")})
        elif file.with_empty:
            yield EmptyRow(place, {})
