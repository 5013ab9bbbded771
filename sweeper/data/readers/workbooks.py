"""Reads xlsx workbooks: finds the sheet, and reads each cell as it is displayed."""

import datetime
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.decoding import open_bytes
from sweeper.data.readers.headers import HEADER_WITHIN, Record, count_filled, rows_of
from sweeper.data.rows.row import Recognises, Row, Uncomputed, as_text
from sweeper.errors import InputError

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"
_PLAIN_NUMBER_FORMAT = re.compile(r"(?P<thousands>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def is_workbook(file: DataFile) -> bool:
    return file.magic in (_ZIP_MAGIC, _OLD_EXCEL_MAGIC)


def read_workbook(file: DataFile) -> Iterator[Row]:
    """Yields the rows of the one visible sheet that has a recognised header, or else of the first."""
    if file.magic == _OLD_EXCEL_MAGIC:
        raise InputError(f"{file.path}: an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    workbook = _Workbook(file.path)
    visible = workbook.visible_titles()
    titles = [title for title in visible if workbook.has_examples(title, file.recognises)]
    if len(titles) > 1:
        names = ", ".join(titles)
        raise InputError(f"{file.path}: several sheets hold examples ({names}). Save the one you mean as its own file.")
    for title in titles or visible[:1]:
        yield from rows_of(str(file.path), workbook.records(title), file.recognises, is_ragged=True)


class _Workbook:
    """Opens a workbook twice, since openpyxl gives either a cell's stored value or its formula."""

    def __init__(self, path: Path) -> None:
        import openpyxl

        self.path = path
        with open_bytes(path) as stream:
            content = stream.read()
        try:
            self.values = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            self.formulas = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=False)
        except Exception as error:  # openpyxl lets zip, XML and key errors through alike
            raise self._unreadable(error) from None

    def visible_titles(self) -> list[str]:
        return [sheet.title for sheet in self.values.worksheets if sheet.sheet_state == "visible"]

    def has_examples(self, title: str, recognises: Recognises | None) -> bool:
        """Returns whether the sheet has a recognised header or, where none is expected, any row."""
        filled = (record.cells for record in self.records(title) if count_filled(record.cells))
        if recognises is None:
            return any(filled)
        return any(map(recognises, itertools.islice(filled, HEADER_WITHIN)))

    def records(self, title: str) -> Iterator[Record]:
        values = self.values[title]
        formulas = self.formulas[title]
        values.reset_dimensions()  # some writers state a wrong size, which would cut rows off
        formulas.reset_dimensions()
        try:
            rows = zip(values.iter_rows(), formulas.iter_rows(), strict=True)
            for line, (cells, formula_cells) in enumerate(rows, start=1):
                yield Record(line, list(map(_displayed, cells, formula_cells)))
        except Exception as error:  # a sheet is parsed only now
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"{self.path}: a zip archive, but not a whole xlsx workbook ({error}). Save it again.")


def _displayed(cell: Any, formula_cell: Any) -> str:
    """Returns a cell as the spreadsheet displays it, but with dates in ISO form."""
    value = cell.value
    if value is None and formula_cell.data_type == "f" and cell.data_type == "n":  # one that gave "" is of type text
        return Uncomputed(formula_cell.coordinate)
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _displayed_number(value, cell.number_format)
    if isinstance(value, datetime.timedelta):
        return str(value)
    return as_text(value) or ""


def _displayed_number(value: float, number_format: str) -> str:
    """Applies a plain format, such as `000`, `#,##0.00` or `0%`. Under any other, it gives 15 digits, as Excel does."""
    parts = _PLAIN_NUMBER_FORMAT.fullmatch(number_format)
    if not parts:
        return f"{value:.15g}"
    if parts["percent"]:
        value *= 100
    width = len(parts["digits"])
    decimals = len(parts["decimals"] or "")
    if decimals:
        width += 1 + decimals
    separator = "," if parts["thousands"] else ""
    return f"{value:0{width}{separator}.{decimals}f}{parts['percent']}"
