"""Handles tables without a header: those that are said to have none, and those that seem to."""

import re
from collections.abc import Mapping

from sweeper.data.labels import columns as label_columns
from sweeper.data.notes import Notes
from sweeper.data.rows.column_hints import line_of
from sweeper.data.rows.layouts import Layout
from sweeper.data.rows.row import Recognises, Row
from sweeper.spec.objectives import TrainingObjective

_LIKE_A_NAME = re.compile(r"(?!-?[\d.,]+$)\S{1,30}( \S{1,30})?")  # two words at most, and not a number


def is_numbered(row: Row) -> bool:
    """Returns whether the row is from a table that was read without a header."""
    return list(row.fields) == [str(place) for place in range(len(row.fields))]


def refuse_header(first: Row, recognises: Recognises) -> None:
    """Refuses a first row that is a header after all, and would be trained on."""
    cells = [str(cell) for cell in first.fields.values()]
    if recognises(cells) or cells == list(first.fields):
        raise first.error(f"data.header is false, but this row is a header: {', '.join(cells)[:200]}.")


def layout_by_content(first: Row, notes: Notes) -> Layout:
    """Returns the layout of labelled texts whose columns nobody has named, if the first row leaves no doubt."""
    columns = label_columns.by_content(first.fields)
    if columns is None:
        shown = ", ".join(f"{place}: {str(cell)[:30]!r}" for place, cell in first.fields.items())
        raise first.error(
            f"it is unclear which column is the label. They count from 0, and hold {shown}.\n"
            "  Say which is which under data, as in columns: {text: 0, label: 1}"
        )
    notes.warn(f"A table has no header, and is read as {line_of(columns)}. If that is wrong, set data.columns.")
    return Layout("classification", columns)


def lost_cells(first: Row) -> list[str] | None:
    """Returns the cells of a row that seems to have been taken for a header, or for one text."""
    names = list(first.fields)
    if names == ["text"] and "\t" in str(first.fields["text"]):  # a .txt file
        return str(first.fields["text"]).split("\t")
    if len(names) < 2 or is_numbered(first):
        return None
    repeats_a_name = any(cell == name for name, cell in first.fields.items())
    if repeats_a_name or not all(map(_LIKE_A_NAME.fullmatch, names)):
        return names
    return None


def likely_columns(cells: list[str], task: TrainingObjective) -> dict[str, str] | None:
    """Returns the numbers of the columns by their roles, if these cells leave little doubt."""
    if task.rows == "labels":
        return label_columns.by_content({str(place): cell for place, cell in enumerate(cells)})
    if task.rows != "pairs" and len(cells) == 2:
        return {"prompt": "0", "completion": "1"}
    return None


def hint(first: Row, task: TrainingObjective, named_columns: Mapping[str, str]) -> str:
    """Returns the lines to add to the error about a first row whose columns are unknown, if a header may be missing."""
    if named_columns and all(map(str.isdigit, named_columns.values())) and not is_numbered(first):
        return "\n  To count the columns of a table that has no header, write under data: header: false"
    cells = lost_cells(first)
    if cells is None:
        return ""
    columns = likely_columns(cells, task)
    numbering = f"    {line_of(columns)}" if columns else "  Then data.columns counts from 0."
    return f"\n  The header may be missing. If so, write under data:\n    header: false\n{numbering}"
