"""Reads a row's text and its label, which is a name, several names or a number."""

import csv
import json
import math
import re
import unicodedata
from typing import Any

from sweeper.data.labels.names import name_of
from sweeper.data.rows.cells import parsed
from sweeper.data.rows.examples import Dropped, Label, Labelled
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import as_text, column_key
from sweeper.errors import InputError
from sweeper.spec.objectives import MULTILABEL, REGRESSION, TrainingObjective

SEPARATORS = ",;|"  # of the labels in one cell
KEEP_AS_CLASSES = "If each cell is really one class, write under data: format: classification"

_NO_VALUE = ("nan", "<na>", "#n/a")  # as pandas and spreadsheets write it
_NO_NUMBER = ("", "na", "n/a", "none", "null")  # these may well be the names of classes
_TOTALS = ("total", "grand total", "sum")
_SWITCHES = {"0": False, "1": True, "false": False, "true": True}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WITH_ONE_GROUP = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # thousands, or three decimals
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")


class SeveralLabels(InputError):
    """A classifier's row lists more labels than one."""


class LabelReader:
    """Reads the rows of one file, all of which must write their lists and their numbers alike."""

    def __init__(self, task: TrainingObjective) -> None:
        self.task = task
        self.separators: set[str] = set()
        self.decimal_marks: set[str] = set()
        self.total = 0.0  # of a regression's labels so far

    def read(self, fields: Fields) -> Labelled | Dropped:
        text = fields.text("text")
        text_pair = fields.text("text_pair")
        label = self._label(fields)
        if label is None:
            return Dropped("rows were dropped: they have no label")
        if not (text + text_pair).strip():
            return Dropped("rows were dropped: they have no text")
        if isinstance(label, float):
            if text.strip().lower() in _TOTALS and math.isclose(label, self.total, rel_tol=1e-3):
                return Dropped("rows were dropped: they are a spreadsheet's total of the labels above")
            self.total += label
        if label == ():
            fields.notes.count("rows have no labels, and count as having none of the classes", fields.row.place)
        return Labelled(text, text_pair or None, label)

    def _label(self, fields: Fields) -> Label | None:
        cell = fields.get("label")
        if cell is None:
            return None
        if not isinstance(cell, list):
            cell = fields.text("label").strip()
            if _is_no_value(cell, fields):
                return None
        if self.task is REGRESSION:
            return self._number(cell, fields)
        if self.task is MULTILABEL:
            return self._names(cell, fields)
        return _one_name(cell, fields)

    def _names(self, cell: str | list[Any], fields: Fields) -> tuple[str, ...]:
        items = cell if isinstance(cell, list) else _written_list(cell)
        if items is None:
            items = self._split(str(cell), fields)
        names = _names_of(items, fields)
        is_vector = len(names) > len(set(names)) and set(names) <= _SWITCHES.keys()
        if is_vector:
            names = _places_of_ones(names, fields)
        return tuple(sorted(set(names)))

    def _split(self, cell: str, fields: Fields) -> list[str]:
        self.separators.update(separator for separator in SEPARATORS if separator in cell)
        if len(self.separators) > 1:
            likeliest = max(self.separators, key=SEPARATORS.index)
            raise fields.row.error(
                f"the labels up to {cell[:60]!r} hold {' and '.join(map(repr, sorted(self.separators)))}, so it is "
                f"unclear which parts them. If it is {likeliest!r}, write under data: "
                + _template_line(fields, f".split({likeliest!r}) | tojson")
            )
        return re.split(f"[{SEPARATORS}]", cell)

    def _number(self, cell: str | list[Any], fields: Fields) -> float | None:
        if isinstance(cell, list):  # as fastText's labels are read
            numbers = _names_of(cell, fields)
            if len(numbers) > 1:
                raise fields.row.error(f"{_column(fields)} is a list, but a regression learns one number.")
            cell = "".join(numbers)
        if cell.lower() in _NO_NUMBER:
            return None
        text = self._with_decimal_point(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"), fields)
        if not (_NUMBER.fullmatch(text) and math.isfinite(float(text))):
            raise fields.row.error(
                f"{_column(fields)} is {cell[:40]!r}, which is not a number. Write it without a unit. "
                "For names, write under train: objective: classification"
            )
        return float(text)

    def _with_decimal_point(self, cell: str, fields: Fields) -> str:
        if _WITH_ONE_GROUP.fullmatch(cell):
            raise _unclear_number(fields, f"the comma in {cell} may part thousands or decimals")
        if _WITH_DECIMAL_COMMA.fullmatch(cell):
            self.decimal_marks.add(",")
        elif "." in cell:
            self.decimal_marks.add(".")
        if len(self.decimal_marks) > 1:
            raise _unclear_number(fields, f"the labels up to {cell[:40]} have both commas and points")
        if _WITH_THOUSANDS.fullmatch(cell):
            return cell.replace(",", "")
        return cell.replace(",", ".")


def _is_no_value(cell: str, fields: Fields) -> bool:
    is_disputed = cell == "-" and fields.name("label") == "gold_label"  # as SNLI and MNLI mark such a row
    return cell.lower() in _NO_VALUE or is_disputed


def _one_name(cell: str | list[Any], fields: Fields) -> str | None:
    if isinstance(cell, list):
        names = _names_of(cell, fields)
        if len(names) > 1:
            raise _several_labels(fields)
        return next(iter(names), None)
    if fields.settings.format != "classification" and len(_written_list(cell) or ()) > 1:
        raise _several_labels(fields, f"\n  {KEEP_AS_CLASSES}")
    return name_of(cell) or None


def _several_labels(fields: Fields, other_fix: str = "") -> SeveralLabels:
    return SeveralLabels(
        f"{fields.row.place}: {_column(fields)} is a list, but under classification an example has exactly one label. "
        f"For several, write under train: objective: multilabel{other_fix}"
    )


def _names_of(items: list[Any], fields: Fields) -> list[str]:
    names = []
    for item in items:
        text = as_text(item)
        if text is None:
            raise fields.row.error(f"{_column(fields)} must list names, not a {type(item).__name__}.")
        name = name_of(text)
        if name and name.lower() not in _NO_VALUE:
            names.append(name)
    return names


def _written_list(cell: str) -> list[Any] | None:
    """Returns the items of a list that JSON, Python, NumPy or PostgreSQL wrote into a cell, if it is one."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    value = parsed(cell)
    if isinstance(value, list | tuple | set):
        return list(value)
    inner = cell[1:-1]
    if re.search(r"[][{}()]", inner):
        return None
    return next(csv.reader([inner.replace("\n", " ")], skipinitialspace=True))  # names without quotes


def _places_of_ones(switches: list[str], fields: Fields) -> list[str]:
    """Reads a multi-hot vector, whose classes have only their places for names."""
    if len(switches) == 2:
        raise fields.row.error(
            f"{_column(fields)} seems to be a multi-hot vector, but with two classes, [0, 1] could also list them "
            "both. List the labels by their names."
        )
    fields.notes.count("rows have a multi-hot vector, whose classes are named by their places from 0", fields.row.place)
    return [str(place) for place, switch in enumerate(switches) if _SWITCHES[switch]]


def _unclear_number(fields: Fields, problem: str) -> InputError:
    without_commas = _template_line(fields, " | replace(',', '')")
    with_points = _template_line(fields, " | replace('.', '') | replace(',', '.')")
    return fields.row.error(
        f"{problem}.\n  If commas part thousands, write under data: {without_commas}\n"
        f"  If they part decimals, write under data: {with_points}"
    )


def _column(fields: Fields) -> str:
    return fields.name("label") or "data.template.label"


def _template_line(fields: Fields, change: str) -> str:
    """Returns the `template:` line that passes the label's cell through `change`, which is Jinja."""
    name = next((name for name in fields.row.fields if column_key(name) == fields.name("label")), "label")
    return "template: " + json.dumps({"label": f"{{{{ row[{name!r}]{change} }}}}"}, ensure_ascii=False)
