"""Reads a column that says which of two answers is better. Where a number may mean either, it stops and asks."""

import re
from dataclasses import dataclass

from sweeper.data.rows import ratings
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.layouts import VERDICT_ROLES
from sweeper.data.rows.row import as_text, column_key
from sweeper.errors import InputError

FIRST = -1.0
SECOND = 1.0
TIE = 0.0
_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|none|no_preference)(?![a-z]).*|bothbad|tievote")
_PLACES = {"a": FIRST, "first": FIRST, "left": FIRST, "b": SECOND, "second": SECOND, "right": SECOND}
_TITLE = re.compile(r"^(model|response|answer|output|completion|option|assistant)_?")  # as in `model_a`
_MARK = re.compile(r"(?:(?<=_)[ab]|\d)$")


@dataclass(frozen=True)
class Verdict:
    """Says where a row has its verdict, and what the two answers are called."""

    role: str  # one of `VERDICT_ROLES`
    column: str
    first: str
    second: str


def mark_of(column: str) -> str:
    """Returns what tells an answer's column from the other's: the `a` of `response_a`, or the `1` of `output1`."""
    mark = _MARK.search(column)
    return mark[0] if mark else column


def find(fields: Fields, first: str, second: str) -> Verdict | None:
    """Returns the verdict that `data.columns` names, or else the one that a column's name suggests."""
    for role in VERDICT_ROLES:
        if fields.has(role):
            return Verdict(role, fields.columns[role], first, second)
    column = ratings.winner_column(fields)
    if column is None:
        return None
    return Verdict("winner", column, first, second)


def margin_of(fields: Fields, verdict: Verdict) -> float | None:
    """Returns a number below 0 if the first answer won, above 0 if the second did, and None without a verdict."""
    cell = fields.cell(verdict.column)
    text = as_text(cell)
    if text is not None and not text.strip():
        return None
    number = ratings.as_number(cell)
    if number is None:
        return _by_name(fields, verdict, str(cell))
    if verdict.role == "margin":
        return number
    if verdict.role == "winner":
        return _by_own_number(fields, verdict, number)
    place = number - 1 if verdict.role == "winner_from_1" else number
    if not place.is_integer() and place != 0.5:
        raise fields.row.error(f"{verdict.column} is {text}, which is the number of neither answer. Round it.")
    return {0.0: FIRST, 1.0: SECOND}.get(place, TIE)


def _by_name(fields: Fields, verdict: Verdict, text: str) -> float:
    name = column_key(text)
    mark = _TITLE.sub("", name)
    first_mark, second_mark = mark_of(verdict.first), mark_of(verdict.second)
    if name == verdict.first or mark == first_mark:
        return FIRST
    if name == verdict.second or mark == second_mark:
        return SECOND
    if mark in _PLACES:
        return _PLACES[mark]
    if _TIE.fullmatch(name):
        return TIE
    # It may also repeat the better answer, or the name of the model that wrote it.
    for columns in ((verdict.first, verdict.second), (f"model_{first_mark}", f"model_{second_mark}")):
        is_first, is_second = (fields.values.get(column) == text for column in columns)
        if is_first or is_second:
            return FIRST * is_first + SECOND * is_second
    raise fields.row.error(
        f"{verdict.column} is {text[:40]!r}, which names neither {verdict.first} nor {verdict.second}. "
        "Write a, b or tie in its place."
    )


def _by_own_number(fields: Fields, verdict: Verdict, number: float) -> float:
    """Reads a number that no setting explains: by a published set's rule, or as the one in an answer's name."""
    names = (verdict.first, verdict.second)
    if names == ("human_ref_a", "human_ref_b") and verdict.column == "labels" and number in (0, 1):  # SHP
        return FIRST if number == 1 else SECOND
    marks = [ratings.as_number(mark_of(name)) for name in names]
    is_helpsteer_3 = verdict.column == "overall_preference" and fields.columns.get("prompt") == "context"
    if marks == [1, 2] and (is_helpsteer_3 or verdict.column == "preference_strength"):
        return number
    names_winner = verdict.column not in ratings.LABELS or fields.has("winner")
    if names_winner and number in marks:
        return FIRST if number == marks[0] else SECOND
    raise _ambiguous(fields, verdict)


def _ambiguous(fields: Fields, verdict: Verdict) -> InputError:
    first, second, column = verdict.first, verdict.second, verdict.column
    named = {role: name for role, name in fields.named.items() if role != "winner"}
    lines = [f"{column} is {fields.values[column]}, and it is unclear which answer a number there stands for."]
    lines += fields.hint(f"If 0 is {first} and 1 is {second}", [named | {"winner_from_0": column}])
    if fields.has("answer_a"):
        swapped = named | {"answer_a": second, "answer_b": first, "winner_from_0": column}
        lines += fields.hint(f"If 1 is {first} and 0 is {second}", [swapped])
    lines += fields.hint(f"If 1 is {first} and 2 is {second}", [named | {"winner_from_1": column}])
    lines += fields.hint(f"If below 0 is {first} and above 0 is {second}", [named | {"margin": column}])
    lines.append("Any other whole number is then a tie.")
    return fields.row.error("\n  ".join(lines))
