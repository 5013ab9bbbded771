"""xlsx: finds the sheet, and reads each cell as it is displayed."""

import datetime
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers.decoding import open_bytes
from sweeper.data.readers.tables import HEADER_WITHIN, Record, filled, rows_under_header
from sweeper.data.rows.row import Recognises, Row, Uncomputed, as_text
from sweeper.errors import InputError


def read_workbook(path: Path, recognises: Recognises) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        raw = file.read()

    def unreadable(error: Exception) -> InputError:
        return InputError(f"{path}: a zip archive, but not a whole xlsx workbook ({error}). Save it again.")

    try:
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=only) for only in (True, False)
        )
    except Exception as error:  # openpyxl lets zip, XML and key errors through alike
        raise unreadable(error) from None

    def records(title: str) -> Iterator[Record]:
        sheets = values[title], formulas[title]
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows off
        try:
            for line, cells in enumerate(zip(*(sheet.iter_rows() for sheet in sheets), strict=True), start=1):
                yield line, list(map(_shown, *cells))
        except Exception as error:  # a sheet is parsed only now
            raise unreadable(error) from None

    def has_header(title: str) -> bool:
        head = itertools.islice((cells for _, cells in records(title) if filled(cells)), HEADER_WITHIN)
        return any(map(recognises, head))

    visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
    titles = list(filter(has_header, visible)) or visible[:1]
    if len(titles) > 1:
        names = ", ".join(titles)
        raise InputError(f"{path}: several sheets hold examples ({names}). Save the one you mean as its own file.")
    for title in titles:
        yield from rows_under_header(str(path), records(title), recognises, ragged=True)


def _shown(cell: Any, source: Any) -> str:
    """A cell as the spreadsheet displays it, for plain number formats; dates in ISO form."""
    value = cell.value
    if value is None and source.data_type == "f" and cell.data_type == "n":  # one that gave "" is of type text
        return Uncomputed(source.coordinate)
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
