"""Defines the two answers that a row compares, and reads those that it calls chosen and rejected."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.rows import ratings
from sweeper.data.rows.examples import Dropped
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import as_text

TIED = Dropped("pairs were dropped: they are ties")
UNJUDGED = Dropped("rows were dropped: nothing says which of their answers is better")
_SCORED_LOWER = "pairs have a lower score for the chosen answer than for the rejected one, and are trained as they are"
# The columns that may hold the score of one answer, which `{}` stands for.
_SCORE_COLUMNS = (
    "score_{}", "{}_score", "score{}", "rating_{}", "{}_rating", "rating{}", "{}_avg_rating", "avg_rating_{}",
    "reward_{}", "{}_reward", "winner_model_{}",
)  # fmt: skip


@dataclass(frozen=True)
class Side:
    cell: Any  # text, or turns
    role: str  # of the column that it came from


@dataclass(frozen=True)
class Sides:
    chosen: Side
    rejected: Side
    hold_prompt: bool = False  # they are whole conversations, into which the row's prompt has gone


def read_labelled(fields: Fields) -> Sides | Dropped:
    """Returns the row's chosen and rejected answer, unless the row also says that they are equally good."""
    sides = Sides(Side(fields.get("chosen"), "chosen"), Side(fields.get("rejected"), "rejected"))
    if (as_text(fields.values.get("status")) or "").strip().lower() == "tie":  # as distilabel marks one
        return TIED
    columns = score_columns(fields, "chosen", "rejected")
    columns = columns or score_columns(fields, fields.columns.get("chosen", ""), fields.columns.get("rejected", ""))
    if columns is None:
        return sides
    # A score that is no number leaves the pair as its author labelled it.
    chosen, rejected = (ratings.as_number(fields.cell(name)) for name in columns)
    if chosen is None or rejected is None:
        return sides
    if chosen == rejected:
        return TIED
    if chosen < rejected:
        fields.note(_SCORED_LOWER)
    return sides


def score_columns(fields: Fields, first: str, second: str) -> tuple[str, str] | None:
    """Returns the columns with the scores of the two answers that go by these names, if there are any."""
    if fields.has("score_a") != fields.has("score_b"):
        raise fields.row.error("score_a and score_b go together. Name a column for each.")
    if fields.has("score_a"):
        return fields.columns["score_a"], fields.columns["score_b"]
    for pattern in _SCORE_COLUMNS:
        if pattern.format(first) in fields.values and pattern.format(second) in fields.values:
            return pattern.format(first), pattern.format(second)
    return None


def by_margin(first: Side, second: Side, margin: float | None) -> Sides | Dropped:
    """Orders two answers. A `margin` below 0 is for the first, and one above 0 for the second."""
    if margin is None:
        return UNJUDGED
    if margin == 0:
        return TIED
    if margin < 0:
        return Sides(first, second)
    return Sides(second, first)
