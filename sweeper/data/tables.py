"""CSV, TSV and xlsx: finds the delimiter and the header, and keeps every cell as text."""

import csv
import datetime
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweeper.data.decoding import lines, open_bytes
from sweeper.data.rows import MAX_ROW_CHARACTERS, Recognises, Row, as_text, column_key, too_large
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
        rows = list(itertools.islice((cells for cells in split if _filled(cells)), HEADER_WITHIN))
        header = next((cells for cells in rows if recognises(cells)), None)
        score = (header is not None, len(header or next(iter(rows), [])))
        if score > best_score:
            best, best_score = delimiter, score
    return (_ONE_COLUMN, False) if best_score == (True, 1) else (best, best_score[0])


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
    return _rows(str(path), _records(path, encoding, options), recognises, ragged=False)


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


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _rows(name: str, records: Iterable[Record], recognises: Recognises, ragged: bool) -> Iterator[Row]:
    filled = (record for record in records if _filled(record[1]))
    head = list(itertools.islice(filled, HEADER_WITHIN))
    if not head:
        return
    widest = max(range(len(head)), key=lambda index: min(_filled(head[index][1]), 2))
    at = next((index for index, (_, cells) in enumerate(head) if recognises(cells)), widest)
    line, header = head[at]
    keys = [column_key(cell) for cell in header]
    for key in keys:
        if key and keys.count(key) > 1:
            raise InputError(f"{name}:{line}: two columns are named {key}. Rename one.")
    width = max(index for index, key in enumerate(keys) if key) + 1
    for line, cells in itertools.chain(head[at + 1 :], filled):
        if cells == header and width > 1:  # files joined with cat
            continue
        if not ragged and _filled(cells[len(header) :]):
            raise InputError(
                f"{name}:{line}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that holds the delimiter."
            )
        if ragged:
            cells += [""] * (width - len(cells))
        yield Row(f"{name}:{line}", {title.strip(): cell for title, cell in zip(header, cells, strict=False) if title})


def read_workbook(path: Path, recognises: Recognises) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        try:
            book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        except Exception as error:  # openpyxl lets zip, XML and key errors through alike
            raise InputError(f"{path}: a zip archive, but not a readable xlsx workbook ({error}).") from None

    def records(sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows off
        return ((line, [_shown(cell) for cell in cells]) for line, cells in enumerate(sheet.iter_rows(), start=1))

    def has_header(sheet: Any) -> bool:
        filled = (cells for _, cells in records(sheet) if _filled(cells))
        return any(recognises(cells) for cells in itertools.islice(filled, HEADER_WITHIN))

    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [sheet for sheet in visible if has_header(sheet)] or visible[:1]
    if len(sheets) > 1:
        names = ", ".join(sheet.title for sheet in sheets)
        raise InputError(f"{path}: several sheets hold examples ({names}). Save the one you mean as its own file.")
    yield from _rows(str(path), records(sheets[0]), recognises, ragged=True)


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet displays it, for plain number formats; dates in ISO form."""
    value = cell.value
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
            decimals = len(form[3] or "")
            width = len(form[2]) + (decimals + 1 if decimals else 0)
            return f"{value * (100 if form[4] else 1):0{width}{',' if form[1] else ''}.{decimals}f}{form[4]}"
        return f"{value:.15g}"
    return str(value) if isinstance(value, datetime.timedelta) else as_text(value) or ""
