"""CSV and TSV: finds the delimiter and the header, and keeps every cell as text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers.decoding import lines
from sweeper.data.rows.row import MAX_ROW_CHARACTERS, Missing, Recognises, Row, column_key, too_large
from sweeper.errors import InputError

Record = tuple[int, list[str]]  # the line it starts on, and its cells

HEADER_WITHIN = 20
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"


def find_delimiter(path: Path, encoding: str, recognises: Recognises) -> tuple[str, bool]:
    """The delimiter, and whether it gives a header that is recognised and has several columns."""
    head = list(itertools.islice(lines(path, encoding), 200))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    best, best_score = ",", (False, 0)
    for delimiter in _DELIMITERS:
        # Line by line, so that a stray quote in a title cannot swallow the header.
        split = (next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []) for line in head)
        rows = list(itertools.islice((cells for cells in split if filled(cells)), HEADER_WITHIN))
        header = next((cells for cells in rows if recognises(cells)), None)
        score = (header is not None, len(header or next(iter(rows), [])))
        if score > best_score:
            best, best_score = delimiter, score
    return (_ONE_COLUMN, False) if best_score == (True, 1) else (best, best_score[0])


def is_table(path: Path, encoding: str, delimiter: str, recognises: Recognises) -> bool:
    """Whether the lines under a header have its width. In prose, `Question, answer` is just a line."""
    head = list(itertools.islice(lines(path, encoding), 200))
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        rows = list(filter(filled, csv.reader(head, delimiter=delimiter, quoting=quoting, skipinitialspace=True)))
        at = next((index for index, cells in enumerate(rows) if recognises(cells)), None)
        if at is None or (at and any(f"{rows[at][0]}, {rows[at][-1]}" in line for line in head)):
            continue
        alike = [len(cells) == len(rows[at]) for cells in rows[at + 1 :]]
        if alike and sum(alike) >= 0.8 * len(alike):
            return True
    return False


def read_delimited(path: Path, encoding: str, delimiter: str, recognises: Recognises) -> Iterator[Row]:
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    for line in itertools.islice(lines(path, encoding), HEADER_WITHIN):
        cells = line.rstrip().split(delimiter)
        if recognises([cell.strip(' "') for cell in cells]):  # `prompt, completion` has a space after each comma
            options["skipinitialspace"] = (
                len(cells) > 1
                and not line.startswith(" ")
                and all(cell.startswith(" ") and not cell.endswith(" ") for cell in cells[1:])
            )
            break
    if delimiter == "\t":
        try:
            for _ in _records(path, encoding, options):
                pass
        except InputError:  # many TSV writers never quote, so their quotation marks are text
            options["quoting"] = csv.QUOTE_NONE
        else:
            _refuse_swallowed_rows(path, _records(path, encoding, options))
    return rows_under_header(str(path), _records(path, encoding, options), recognises, ragged=False)


def _refuse_swallowed_rows(path: Path, records: Iterable[Record]) -> None:
    """Two stray quotation marks make one cell of all between them, and nothing in the syntax shows it."""
    for line, cells in records:
        if any("\n" in cell and "\t" in cell for cell in cells):
            parts = "\t".join(cells).split("\n")
            if all(part.count("\t") == len(cells) - 1 for part in parts if part):
                raise InputError(
                    f"{path}:{line}: the quotation mark on this line is closed on line {line + len(parts) - 1}, which "
                    f"makes one row of what looks like {len(parts)}. If the mark is text, put its cell in quotes and "
                    'write it as "". If it is one row, save the file as CSV or JSONL.'
                )


def _records(path: Path, encoding: str, options: dict[str, Any]) -> Iterator[Record]:
    reader = csv.reader(lines(path, encoding), **options)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}:{start}") from None
        raise InputError(
            f'{path}:{start}: a quoted cell is not closed properly. Inside quotes, write a quotation mark as "".'
        ) from None


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def rows_under_header(name: str, records: Iterable[Record], recognises: Recognises, ragged: bool) -> Iterator[Row]:
    remaining = (record for record in records if filled(record[1]))
    head = list(itertools.islice(remaining, HEADER_WITHIN))
    if not head:
        return
    widest = max(range(len(head)), key=lambda index: min(filled(head[index][1]), 2))
    at = next((index for index, (_, cells) in enumerate(head) if recognises(cells)), widest)
    line, header = head[at]
    keys = [column_key(cell) for cell in header]
    for key in keys:
        if key and keys.count(key) > 1:
            raise InputError(f"{name}:{line}: two columns are named {key}. Rename one.")
    width = max(index for index, key in enumerate(keys) if key) + 1
    for line, cells in itertools.chain(head[at + 1 :], remaining):
        if cells == header and width > 1:  # files joined with cat
            continue
        if not ragged and filled(cells[len(header) :]):
            raise InputError(
                f"{name}:{line}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that holds the delimiter."
            )
        if ragged:
            cells += [""] * (width - len(cells))
        cells = [cell if cell.strip() else Missing(cell) for cell in cells]
        yield Row(f"{name}:{line}", {title.strip(): cell for title, cell in zip(header, cells, strict=False) if title})
