"""Finds what a row says of how good its answers are: their scores or ranks, or which of them won."""

import math
import re
import unicodedata
from typing import Any

from sweeper.data.rows import cells
from sweeper.data.rows.column_hints import is_identifier
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import as_text, column_key, is_blank

# Only these names leave no doubt about which end is better. A `toxicity_score` or a `ranking` does.
SCORES = (
    "overall_score", "score", "scores", "rating", "ratings", "reward", "rewards", "reward_score", "reward_scores",
    "rm_score", "rm_scores", "all_rm_scores", "pm_score", "votes", "upvotes",
)  # fmt: skip
RANKS = ("rank", "ranks")
# Columns that name the better of two answers.
WINNERS = (
    "winner", "better_response_id", "better_response", "better", "preferred_response", "preferred", "preference",
    "overall_preference", "preference_strength", "best_response", "best", "choice", "chosen", "selected", "verdict",
    "winner_id", "winner_index", "chosen_id", "chosen_index", "chosen_idx", "best_index", "best_idx",
)  # fmt: skip
LABELS = ("label", "labels", "correct", "vote")  # These may too, but a 1 in them may also mean "yes, the first".
# The keys under which an object of a list has its answer.
TEXT_KEYS = ("response", "answer", "text", "content", "completion", "output", "generation", "summary", "messages")

_NO_NUMBER = ("", "n/a", "na", "nan", "none", "null")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})")  # 1,234 may be a thousand


def number(fields: Fields, name: str, value: Any) -> float | None:
    """Returns a score as a number, or None if there is none. `name` is its column or key."""
    text = as_text(value)
    if text is not None and text.strip().lower() in _NO_NUMBER:
        return None
    score = as_number(value)
    if score is None:
        raise fields.row.error(f"{name} must be a number, not {str(value)[:40]!r}. Correct it, or leave it empty.")
    return score


def as_number(value: Any) -> float | None:
    """Returns the number that a value is, with true as 1 and false as 0, or else None."""
    text = unicodedata.normalize("NFKC", as_text(value) or "").strip().lower().replace("\u2212", "-")
    if text in ("true", "false"):
        return float(text == "true")
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        score = float(text)
    except ValueError:
        return None
    return score if math.isfinite(score) else None


def of_each(fields: Fields, column: str, items: list[Any]) -> dict[str, list[Any]]:
    """Returns all that may rate the items of a column's list, by name: keys of the items, and lists beside them."""
    ratings: dict[str, list[Any]] = {}
    for name, cell in fields.values.items():
        values = cells.unpacked(cell) if name != column else None
        if isinstance(values, list) and (name in (*SCORES, *RANKS) or len(values) == len(items)):
            ratings[name] = values
    records = [_by_key(item) for item in items if isinstance(item, dict)]
    if len(records) == len(items):
        for name in dict.fromkeys(name for record in records for name in record):
            ratings[name] = [record.get(name) for record in records]
    named = fields.settings.named_columns
    known = (*SCORES, *RANKS, named.get("scores"), named.get("ranks"))
    return {name: values for name, values in ratings.items() if name in known or _may_rate(name, values)}


def winner_column(fields: Fields) -> str | None:
    """Returns the column that, by its name, may say which answer is the best."""
    for name in (*WINNERS, *LABELS):
        is_free = name in fields.values and name not in fields.columns.values()
        if is_free and as_text(fields.values[name]) is not None:
            return name
    return None


def _by_key(item: dict[str, Any]) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in item.items()}


def _may_rate(name: str, values: list[Any]) -> bool:
    if is_identifier(name) or name in ("answer_start", "answer_end", *TEXT_KEYS):
        return False
    filled = [value for value in values if not is_blank(value)]
    return bool(filled) and all(as_number(value) is not None for value in filled)


def answer_in(item: dict[str, Any]) -> Any:
    """Returns the answer that an object of a list holds, or None if no key is named for one."""
    record = _by_key(item)
    return next((record[name] for name in TEXT_KEYS if name in record), None)
