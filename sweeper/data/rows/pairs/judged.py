"""Reads a row that has two answers in columns of their own, and a verdict or a score for each."""

from typing import Any

from sweeper.data.rows import cells, column_hints, ratings
from sweeper.data.rows.examples import Dropped
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.layouts import VERDICT_ROLES
from sweeper.data.rows.pairs import verdicts
from sweeper.data.rows.pairs.sides import Side, Sides, by_margin, score_columns
from sweeper.data.rows.row import as_text
from sweeper.errors import InputError

_JUDGED = "rows have two answers, of which the better one is chosen"


def read_judged(fields: Fields) -> Sides | Dropped:
    first = Side(fields.get("answer_a"), "answer_a")
    second = Side(fields.get("answer_b"), "answer_b")
    judge = find_judge(fields)
    if judge is None:
        raise _no_judge(fields)
    if isinstance(judge, verdicts.Verdict):
        margin = verdicts.margin_of(fields, judge)
        columns = judge.column
    else:
        margin = _difference(fields, *judge)
        columns = " and ".join(judge)
    sides = by_margin(first, second, margin)
    if isinstance(sides, Dropped):
        return sides
    fields.note(_JUDGED, lambda: [f"That is read from {columns}."])
    return _turn_by_turn(fields, sides) or sides


def find_judge(fields: Fields) -> verdicts.Verdict | tuple[str, str] | None:
    """Returns the row's verdict, or else the columns of its two scores. One that the spec names comes first."""
    first, second = fields.columns["answer_a"], fields.columns["answer_b"]
    verdict = verdicts.find(fields, first, second)
    if any(map(fields.has, VERDICT_ROLES)):
        return verdict
    scores = score_columns(fields, verdicts.mark_of(first), verdicts.mark_of(second))
    scores = scores or score_columns(fields, first, second)
    if verdict is None or fields.has("score_a"):
        return scores
    return verdict


def has_third_answer(fields: Fields) -> bool:
    """Returns whether the row has an `answer_c` beside its `answer_b`, as a multiple-choice question does."""
    second = fields.columns["answer_b"]
    return second[:-1] + chr(ord(second[-1]) + 1) in fields.values


def _difference(fields: Fields, first_column: str, second_column: str) -> float | None:
    first = ratings.number(fields, first_column, fields.cell(first_column))
    second = ratings.number(fields, second_column, fields.cell(second_column))
    if first is None or second is None:
        return None
    return second - first


def _no_judge(fields: Fields) -> InputError:
    first, second = fields.columns["answer_a"], fields.columns["answer_b"]
    shown = ", ".join(name[:40] for name in list(fields.row.fields)[:30])
    lines = [f"no column is known to say whether {first} or {second} is better. The columns are: {shown}."]
    for name in fields.values:
        if name not in fields.columns.values() and not column_hints.is_identifier(name):
            lines += fields.hint(f"If {name} names the better one", [fields.named | {"winner": name}])
    others = {role: name for role, name in fields.named.items() if role not in ("answer_a", "answer_b")}
    lines += fields.hint(f"If {first} is always better", [others | {"chosen": first, "rejected": second}])
    lines.append("A column with a number has the role winner_from_0, winner_from_1, margin, score_a or score_b.")
    return fields.row.error("\n  ".join(lines))


def _turn_by_turn(fields: Fields, sides: Sides) -> Sides | None:
    """Returns two whole conversations if the prompt and both answers are lists with a text for each turn."""
    questions = _texts(fields.get("prompt")) if fields.has("prompt") else []
    if not questions:
        return None
    conversations = []
    for side in (sides.chosen, sides.rejected):
        answers = _texts(side.cell)
        if len(answers) != len(questions):
            return None
        turns = []
        for question, answer in zip(questions, answers, strict=True):
            turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        conversations.append(Side(turns, side.role))
    return Sides(conversations[0], conversations[1], hold_prompt=True)


def _texts(cell: Any) -> list[str]:
    """Returns the texts of a cell that is a list of them, or else none."""
    items = cells.unpacked(cell)
    if not isinstance(items, list) or any(as_text(item) is None for item in items):
        return []
    return [str(as_text(item)) for item in items]
