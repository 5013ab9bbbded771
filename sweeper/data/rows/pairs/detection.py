"""Tells whether a file holds preference pairs, where its columns' names alone do not."""

from collections.abc import Sequence
from typing import Any

from sweeper.data.rows import ratings
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.layouts import ANSWER_LISTS, RIGHT_ANSWERS, VERDICT_ROLES
from sweeper.data.rows.pairs import judged, ranked
from sweeper.data.rows.row import Row
from sweeper.spec.objectives import OBJECTIVES
from sweeper.spec.settings import Data


def holds_pair(first_rows: Sequence[Row], data: Data) -> bool:
    """Returns whether a file that begins with these rows is most likely meant for a pair objective.

    A bare list may be a ranking or several right answers. Either reading gets a note that names the other.
    """
    parser = RowParser(data, task=OBJECTIVES["dpo"])
    layout = parser.layout_of(first_rows[0]) if first_rows else None
    if layout is None:
        return False
    fields = parser.fields_of(first_rows[0], layout)
    if fields.has("chosen") or fields.has("ranked"):
        return True
    if fields.has("answer_a"):
        return judged.find_judge(fields) is not None or RowParser(data).layout_of(first_rows[0]) is None
    lists = [ranked.items_of(parser.fields_of(row, layout)) or [] for row in first_rows]
    if not all(map(_may_be_answer, lists[0])):
        return False
    return _is_rated(fields, lists[0]) or _looks_ranked(fields, lists)


def _is_rated(fields: Fields, items: list[Any]) -> bool:
    if any(map(fields.has, ("scores", "ranks", *VERDICT_ROLES))):
        return True
    if len(items) == 2 and ratings.winner_column(fields):
        return True
    return bool(ratings.of_each(fields, fields.columns["answers"], items))


def _looks_ranked(fields: Fields, lists: list[list[Any]]) -> bool:
    """Returns whether these rows' bare lists are more likely rankings than right answers."""
    column = fields.columns["answers"]
    if column in RIGHT_ANSWERS or "answers" in fields.named:
        return False
    if isinstance(fields.values[column], str) and column not in ANSWER_LISTS:  # the task may be to write a list
        return all(len(items) == 2 for items in lists)
    return all(len(items) >= 2 for items in lists)


def _may_be_answer(item: object) -> bool:
    return not isinstance(item, dict) or ratings.answer_in(item) is not None
