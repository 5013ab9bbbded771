"""Reads a row's right answers, of which it may have several. The first is trained, and metrics take the best."""

import functools
import json
from typing import Any

from sweeper.data.rows import cells, ratings
from sweeper.data.rows.fields import Fields, listed
from sweeper.data.rows.layouts import ANSWER_LISTS, reference_role
from sweeper.data.rows.row import JsonNumber, as_text

SEVERAL = "rows have a list of right answers: the first is the target, and a metric takes the best over all"
LIST_AS_TEXT = "rows have an answer that is written as a list, which is taken as one text"


def read_answers(fields: Fields) -> list[str]:
    """Returns at least one answer, which is empty if the row has none."""
    role = reference_role(fields.format)
    list_column = fields.name("answers")
    answers = []
    if role in fields.settings.templates:
        answers += _from_template(fields, role)
    elif fields.has(role) and fields.name(role) != list_column:
        answers += _from_column(fields, role)
    if list_column:
        answers += _from_column(fields, "answers")
    return distinct(answers) or answers[:1] or [""]


def distinct(answers: list[str]) -> list[str]:
    """Returns each answer that says anything, once."""
    return list(dict.fromkeys(answer for answer in answers if answer.strip()))


def texts_in(cell: Any, column: str) -> list[str] | None:
    """Returns the answers of a cell that has or spells a list of them, in any published form, or else None."""
    if column in ANSWER_LISTS:
        return _texts_of(cells.unpacked(cell))
    cell = _list_in_text(cell) or cell
    return _texts_of(cell)


def _from_template(fields: Fields, role: str) -> list[str]:
    """Returns what the template prints. One that only names a list of texts stands for that column."""
    column = fields.settings.bare_templates.get(role)
    cell = fields.values.get(column or "")
    if column and isinstance(cell, list) and any(map(_is_text, cell)):
        return _of_list(fields, column, fields.cell(column))
    return [fields.text(role)]


def _from_column(fields: Fields, role: str) -> list[str]:
    column = str(fields.name(role))
    cell = fields.get(role)
    if role == "answers":
        cell = cells.unpacked(cell)
    elif spelled := _list_in_text(cell):
        if column in ("answer", *ANSWER_LISTS):  # in another column, the task may be to write a list
            cell = spelled
        else:
            fields.note(LIST_AS_TEXT, functools.partial(_how_to_read_as_list, fields, column))
    if isinstance(cell, list | dict):
        return _of_list(fields, column, cell)
    return [fields.text(role)]


def _of_list(fields: Fields, column: str, cell: Any) -> list[str]:
    if column not in fields.settings.named_columns.values():
        _refuse_rated(fields, column, listed(cells.as_records(cell)))
    texts = _texts_of(cell)
    if texts is None:
        problem = f"{column} must be text or a list of texts, not {str(cell)[:40]}."
        raise fields.row.error("\n  ".join(filter(None, [problem, _how_to_train_whole(fields, column)])))
    fields.note(SEVERAL, functools.partial(_other_readings, fields, column))
    return texts


def _list_in_text(cell: Any) -> Any:
    """Returns the answers that a text spells, or None. `[0, 1]` is one answer: only quoted words make a list."""
    if not isinstance(cell, str):
        return None
    value = cells.unpacked(cell)
    if isinstance(value, list) and any(map(_is_text, value)) and _texts_of(value):
        return value
    if isinstance(value, dict) and ("aliases" in value or "answer_start" in value):  # TriviaQA's and SQuAD's
        return value
    return None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, JsonNumber)


def _texts_of(cell: Any) -> list[str] | None:
    items = cell
    if isinstance(cell, dict) and "aliases" in cell:  # TriviaQA's
        items = [cell.get("value"), *listed(cell["aliases"])]
    elif isinstance(cell, dict) and (isinstance(cell.get("text"), list) or "answer_start" in cell):  # SQuAD's
        items = listed(cell.get("text"))
    if not isinstance(items, list):
        return None
    texts = []
    for item in items:
        if isinstance(item, dict):
            if "role" in item or ratings.answer_in(item) is None:
                return None
            item = ratings.answer_in(item)
        text = as_text(item)
        if text is None:
            return None
        texts.append(str(text))
    return texts


def _refuse_rated(fields: Fields, column: str, items: list[Any]) -> None:
    """Stops at answers that have scores, ranks or a winner, since some of those are likely to be wrong."""
    judge = next(iter(ratings.of_each(fields, column, items)), None) or ratings.winner_column(fields)
    if judge is None or _texts_of(items) is None:
        return
    lines = [f"{judge} seems to rate the answers in {column}, so they may not all be right."]
    lines += fields.hint("To train the best against the worst", [fields.named], objective="dpo")
    lines += fields.hint("If they are all right", [fields.named | {"answers": column}])
    raise fields.row.error("\n  ".join(lines))


def _other_readings(fields: Fields, column: str) -> list[str]:
    return [*_how_to_rank(fields, column), _how_to_train_whole(fields, column)]


def _how_to_rank(fields: Fields, column: str) -> list[str]:
    others = {role: name for role, name in fields.named.items() if name != column}
    options = [others, others | {"ranked": column}]
    return fields.hint("If the list is a ranking, best first", options, objective="dpo")


def _how_to_train_whole(fields: Fields, column: str) -> str:
    """Returns the template that prints the cell whole, where no other setting would stand in its way."""
    if fields.settings.templates or fields.has("answers") or fields.format != "completion":
        return ""
    name = next(name for name, value in fields.row.fields.items() if value is fields.values[column])
    printing = "string" if isinstance(fields.values[column], str) else "tojson"
    template = json.dumps({"completion": f"{{{{ row[{name!r}] | {printing} }}}}"}, ensure_ascii=False)
    return f"If the model should write all of it, write under data: template: {template}"


def _how_to_read_as_list(fields: Fields, column: str) -> list[str]:
    others = {role: name for role, name in fields.named.items() if name != column}
    lines = fields.hint("If it holds several right answers", [others | {"answers": column}])
    return lines + _how_to_rank(fields, column)
