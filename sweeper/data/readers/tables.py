"""Reads CSV and TSV: finds the delimiter and the quoting, and keeps every cell as text."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sweeper.data.readers import empty_rows
from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.decoding import lines
from sweeper.data.readers.headers import HEADER_WITHIN, Record, count_filled, rows_of
from sweeper.data.rows.row import MAX_ROW_CHARACTERS, Recognises, Row, too_large
from sweeper.errors import InputError

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # no text holds this delimiter, so a lone column may hold commas
_SAMPLED_LINES = 200
_EVEN_SHARE = 0.8  # of the rows, which must be of one width


class _Fit(NamedTuple):
    """Says how well a delimiter suits a file. The greater one suits it better."""

    has_header: bool  # one that is recognised
    columns: int


def is_table(file: DataFile) -> bool:
    """Returns whether the file is named as a table, or has a recognised header with lines of its width under it."""
    if file.suffix in SUFFIXES:
        return True
    sample = _first_lines(file, _SAMPLED_LINES)
    if file.recognises is None:
        return _even_delimiter(sample) is not None
    delimiter, fit = _find_delimiter(sample, file.recognises)
    if not fit.has_header or fit.columns == 1:
        return False
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        reader = csv.reader(sample, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
        if _has_even_rows([cells for cells in reader if count_filled(cells)], sample, file.recognises):
            return True
    return False


def _has_even_rows(rows: list[list[str]], sample: list[str], recognises: Recognises) -> bool:
    """Returns whether most rows under the header have its width. In prose, `Question, answer` is just a line."""
    position = next((index for index, cells in enumerate(rows) if recognises(cells)), None)
    if position is None:
        return False
    header = rows[position]
    if position > 0 and any(f"{header[0]}, {header[-1]}" in line for line in sample):
        return False
    is_alike = [len(cells) == len(header) for cells in rows[position + 1 :]]
    return bool(is_alike) and sum(is_alike) >= _EVEN_SHARE * len(is_alike)


def read_table(file: DataFile) -> Iterator[Row]:
    delimiter = _delimiter_of(file)
    options: dict[str, Any] = {
        "delimiter": delimiter,
        "strict": True,
        "skipinitialspace": _has_space_after_delimiter(file, delimiter),
    }
    if delimiter == "\t":
        if _can_be_parsed(file, options):
            _refuse_swallowed_rows(file.path, _records(file, options))
        else:  # many TSV writers never quote, so their quotation marks are text
            options["quoting"] = csv.QUOTE_NONE
    rows = rows_of(str(file.path), _records(file, options), file.recognises, is_ragged=False)
    if file.with_empty:
        return empty_rows.in_table(rows, file.path, file.encoding, delimiter)
    return rows


def _delimiter_of(file: DataFile) -> str:
    sample = _first_lines(file, _SAMPLED_LINES)
    if file.recognises is None:
        return _even_delimiter(sample) or ("\t" if file.suffix == ".tsv" else ",")
    delimiter, fit = _find_delimiter(sample, file.recognises)
    if not fit.has_header:
        return _even_delimiter(sample) or delimiter
    return _ONE_COLUMN if fit.columns == 1 else delimiter


def _even_delimiter(sample: list[str]) -> str | None:
    """Returns the delimiter that gives the most rows one width, if any gives that to nearly all."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    shares = {}
    for delimiter in "\t;,|":  # Of several that are as good, the first is the least likely to be text.
        shares[delimiter] = _share_of_one_width(sample, delimiter, csv.QUOTE_MINIMAL)
    shares["\t"] = max(shares["\t"], _share_of_one_width(sample, "\t", csv.QUOTE_NONE))  # many TSV writers never quote
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= _EVEN_SHARE else None


def _share_of_one_width(sample: list[str], delimiter: str, quoting: Any) -> float:
    reader = csv.reader((line[:10_000] for line in sample), delimiter=delimiter, quoting=quoting)
    widths = Counter(len(cells) for cells in reader if count_filled(cells))
    several = [count for width, count in widths.items() if width > 1]
    return max(several, default=0) / max(widths.total(), 1)


def _first_lines(file: DataFile, count: int) -> list[str]:
    return list(itertools.islice(lines(file.path, file.encoding), count))


def _find_delimiter(sample: list[str], recognises: Recognises) -> tuple[str, _Fit]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    fits = {delimiter: _fit_of(delimiter, sample, recognises) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)  # the first, of several that are as good
    return best, fits[best]


def _fit_of(delimiter: str, sample: list[str], recognises: Recognises) -> _Fit:
    rows = []
    for line in sample:  # one by one, so that a stray quote in a title cannot swallow the header
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        if count_filled(cells):
            rows.append(cells)
        if len(rows) == HEADER_WITHIN:
            break
    for cells in rows:
        if recognises(cells):
            return _Fit(has_header=True, columns=len(cells))
    return _Fit(has_header=False, columns=len(rows[0]) if rows else 0)


def _has_space_after_delimiter(file: DataFile, delimiter: str) -> bool:
    """Returns whether the header is written like `prompt, completion`. Such spaces are then no part of any cell."""
    if file.recognises is None:
        return False
    for line in _first_lines(file, HEADER_WITHIN):
        first, *others = line.rstrip().split(delimiter)
        if file.recognises([cell.strip(' "') for cell in (first, *others)]):
            is_spaced = all(cell.startswith(" ") and not cell.endswith(" ") for cell in others)
            return bool(others) and is_spaced and not line.startswith(" ")
    return False


def _can_be_parsed(file: DataFile, options: dict[str, Any]) -> bool:
    try:
        for _ in _records(file, options):
            pass
    except InputError:
        return False
    return True


def _refuse_swallowed_rows(path: Path, records: Iterable[Record]) -> None:
    """Refuses a TSV in which two stray quotation marks make one cell of all between them. No syntax error shows it."""
    for line, cells in records:
        if any("\n" in cell and "\t" in cell for cell in cells):
            parts = "\t".join(cells).split("\n")
            if all(part.count("\t") == len(cells) - 1 for part in parts if part):
                raise InputError(
                    f"{path}:{line}: the quotation mark on this line is closed on line {line + len(parts) - 1}, which "
                    f"makes one row of what looks like {len(parts)}. If the mark is text, put its cell in quotes and "
                    'write it as "". If it is one row, save the file as CSV or JSONL.'
                )


def _records(file: DataFile, options: dict[str, Any]) -> Iterator[Record]:
    """Yields the file's records. `options` are those of `csv.reader`."""
    reader = csv.reader(lines(file.path, file.encoding), **options)
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{file.path}:{line}") from None
        raise InputError(
            f'{file.path}:{line}: a quoted cell is not closed properly. Inside quotes, write a quotation mark as "".'
        ) from None
