"""Reads a row that has a list of answers, ranked or rated, as its best answer against its worst."""

from typing import Any

from sweeper.data.rows import cells, ratings
from sweeper.data.rows.examples import Dropped
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.layouts import ANSWER_LISTS, RIGHT_ANSWERS, VERDICT_ROLES
from sweeper.data.rows.pairs import verdicts
from sweeper.data.rows.pairs.sides import TIED, UNJUDGED, Side, Sides, by_margin
from sweeper.data.rows.row import is_blank
from sweeper.errors import InputError

TOO_FEW = Dropped("rows were dropped: they have fewer than two answers to compare")
_IN_ORDER = "rows have a list of answers, which is taken as a ranking: the first is chosen, and the last rejected"
_RATED = "rows have rated answers: the best is chosen, and the worst rejected"
_UNRATED = "rows have an answer without a rating, which is left out"

Merits = list[float | None]  # for each answer; higher is better


def list_role(fields: Fields) -> str:
    return "ranked" if fields.has("ranked") else "answers"


def items_of(fields: Fields) -> list[Any] | None:
    """Returns the row's list of answers, or None if its cell holds something else, such as a text or a chat's turns."""
    items = cells.as_records(cells.unpacked(fields.values.get(fields.columns[list_role(fields)])))
    if not isinstance(items, list):
        return None
    if any(isinstance(item, dict) and item.keys() == {"role", "content"} for item in items):
        return None
    return items


def read_ranked(fields: Fields) -> Sides | Dropped:
    role = list_role(fields)
    column = fields.columns[role]
    if is_blank(fields.get(role)):
        return TOO_FEW
    items = items_of(fields)
    if items is None:
        raise fields.row.error(f"{column} must be a list of answers, not {str(fields.get(role))[:40]!r}.")
    if len(items) < 2:
        return TOO_FEW
    answers = [Side(_answer_of(fields, column, item), role) for item in items]
    if role == "ranked":
        return Sides(answers[0], answers[-1])
    rated = ratings.of_each(fields, column, items)
    verdict = verdicts.find(fields, "the first answer", "the second")
    if rated and not any(map(fields.has, VERDICT_ROLES)):
        return _by_merit(fields, answers, _merits(fields, column, rated, len(items)))
    if fields.has("scores") or fields.has("ranks"):
        return _unrated(fields, column)
    if verdict:
        return _by_verdict(fields, column, answers, verdict)
    # Elsewhere in the file, such a row is likely to have scores. Its order then means nothing.
    lacks_scores = any(is_blank(fields.values.get(name, 0)) for name in (*ratings.SCORES, *ratings.RANKS))
    if lacks_scores or isinstance(items[0], dict):
        return _unrated(fields, column)
    fields.note(_IN_ORDER, lambda: _how_to_read_as_right(fields, column))
    return Sides(answers[0], answers[-1])


def _answer_of(fields: Fields, column: str, item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    answer = ratings.answer_in(item)
    if answer is None and not any(map(is_blank, item.values())):
        keys = ", ".join(map(str, item))
        raise fields.row.error(f"an answer in {column} has only the keys {keys}. Put its text under response.")
    return answer


def _merits(fields: Fields, column: str, rated: dict[str, list[Any]], count: int) -> Merits:
    """Returns the answers' merits by the rating that the spec names, or else by those whose meaning is clear."""
    if fields.has("scores"):
        signs = {fields.columns["scores"]: 1}
    elif fields.has("ranks"):
        signs = {fields.columns["ranks"]: -1}
    else:
        signs = {name: 1 for name in ratings.SCORES if name in rated}
        signs |= {name: -1 for name in ratings.RANKS if name in rated}
    if not signs:
        raise _ask_for_rating(fields, column, rated, "it is unclear how the answers are rated")
    readings = {name: _signed(fields, name, rated.get(name, [None] * count), sign) for name, sign in signs.items()}
    for name, merits in readings.items():
        if len(merits) not in (0, count):
            raise fields.row.error(f"{name} has {len(merits)} values for the {count} answers in {column}.")
    name, merits = next(iter(readings.items()))
    if any(_contradicts(other, merits) for other in readings.values()):
        raise _ask_for_rating(fields, column, rated, f"{' and '.join(readings)} disagree about the best answer")
    if name in fields.values:
        fields.cell(name)
    if _ends(merits):
        fields.note(_RATED, lambda: [f"That is read from {name}."])
    return merits


def _signed(fields: Fields, name: str, values: list[Any], sign: int) -> Merits:
    numbers = [ratings.number(fields, name, value) for value in values]
    return [None if number is None else sign * number for number in numbers]


def _ends(merits: Merits) -> tuple[int, int] | None:
    """Returns the places of the first best answer and of the last worst one, or None if all are alike."""
    known = {place: merit for place, merit in enumerate(merits) if merit is not None}
    if len(set(known.values())) < 2:
        return None
    return max(known, key=known.__getitem__), min(reversed(known), key=known.__getitem__)


def _contradicts(other: Merits, merits: Merits) -> bool:
    """Returns whether `other` puts the worst answer by `merits` above the best."""
    ends = _ends(merits)
    if ends is None or not other:
        return False
    best, worst = other[ends[0]], other[ends[1]]
    return best is not None and worst is not None and best < worst


def _by_merit(fields: Fields, answers: list[Side], merits: Merits) -> Sides | Dropped:
    if len(merits) - merits.count(None) < 2:
        return UNJUDGED
    ends = _ends(merits)
    if ends is None:
        return TIED
    if None in merits:
        fields.note(_UNRATED)
    return Sides(answers[ends[0]], answers[ends[1]])


def _by_verdict(fields: Fields, column: str, answers: list[Side], verdict: verdicts.Verdict) -> Sides | Dropped:
    if len(answers) == 2:
        return by_margin(answers[0], answers[1], verdicts.margin_of(fields, verdict))
    problem = f"{verdict.column} may name the best of the {len(answers)} answers in {column}, but not the worst."
    lines = [f"{problem} Give each answer a score.", *_how_to_read_in_order(fields, column)]
    raise fields.row.error("\n  ".join(lines))


def _unrated(fields: Fields, column: str) -> Dropped:
    return Dropped(UNJUDGED.why, lambda: _how_to_read_in_order(fields, column))


def _ask_for_rating(fields: Fields, column: str, rated: dict[str, list[Any]], problem: str) -> InputError:
    lines = [f"{problem}."]
    for name in rated:
        lines += fields.hint(f"If a higher {name} is better", [fields.named | {"scores": name}])
        lines += fields.hint(f"If a lower {name} is better", [fields.named | {"ranks": name}])
    return fields.row.error("\n  ".join(lines + _how_to_read_in_order(fields, column)))


def _how_to_read_in_order(fields: Fields, column: str) -> list[str]:
    replaced = ("answers", "scores", "ranks", *VERDICT_ROLES)
    others = {role: name for role, name in fields.named.items() if role not in replaced}
    return fields.hint("If the list is a ranking, best first", [others | {"ranked": column}])


def _how_to_read_as_right(fields: Fields, column: str) -> list[str]:
    as_list = fields.named | {"answers": column}
    if not isinstance(fields.values[column], str):
        return fields.hint("If they are all right answers", [fields.named, as_list], objective="sft")
    lines = fields.hint("If they are all right answers", [as_list], objective="sft")
    if column not in (*ANSWER_LISTS, *RIGHT_ANSWERS):
        lines += fields.hint("If the model should write the list", [fields.named], objective="sft")
    return lines
