"""Bounds on a trial's scores. A trial that is past one cannot win."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from sweeper.spec.metrics import Objective
from sweeper.spec.values import Number, Section, either
from sweeper.wording import score_text, value_text

ROUNDING = 1e-9  # a score this far past a bound is on it

Bound = Annotated[
    Annotated[str, Field(pattern=r"^[+-](\d+\.?\d*|\.\d+)%?$")] | Number,
    either("a number, or a change from the untuned model with its sign, such as +2%"),
]


class Limit(Section):
    min: Bound | None = None
    """A number, or a change from the untuned model: `-5%`, or in quotes, `'-0.1'`."""
    max: Bound | None = None
    """Likewise: `2.5`, `+2%` or `+0.1`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs a min or a max")
        return self

    @property
    def is_relative(self) -> bool:
        return isinstance(self.min, str) or isinstance(self.max, str)


Limits = Mapping[str, Limit]
Untuned = Mapping[str, float] | None  # the untuned model's scores, once they are known
Rank = tuple[bool, float, float]


def _bound(given: str | float, untuned: float | None) -> float | None:
    """Returns a bound as a score, or None for a change from an untuned model that has not been scored."""
    if not isinstance(given, str):
        return given
    if untuned is None:
        return None
    change = float(given.removesuffix("%"))
    if given.endswith("%"):
        return untuned + abs(untuned) * change / 100
    return untuned + change


def _excess(limit: Limit, score: float | None, untuned: float | None) -> float | None:
    """Returns how far a score is past the nearer bound: at most 0 within the limit, and None if that is unknown."""
    distances = []
    for given, sign in ((limit.min, -1), (limit.max, 1)):
        if given is None:
            continue
        bound = _bound(given, untuned)
        if score is None or bound is None:
            return None
        distances.append(sign * (score - bound))
    furthest = max(distances)
    if furthest > ROUNDING:
        return furthest
    return min(furthest, 0.0)


def excesses(limits: Limits, scores: Mapping[str, Any], untuned: Untuned) -> dict[str, float | None]:
    """Returns by metric how far these scores lie past its limit."""
    return {name: _excess(limit, scores.get(name), (untuned or {}).get(name)) for name, limit in limits.items()}


def breach(limits: Limits, scores: Mapping[str, Any], untuned: Untuned) -> str | None:
    """Returns in words which limit these scores are past. One that cannot be checked is not kept either."""
    for name, excess in excesses(limits, scores, untuned).items():
        if excess is None:
            whose = "it" if scores.get(name) is None else "the untuned model"
            return f"{whose} has no {name}, which sweep.limits bounds"
        if excess > 0:
            return _breach_text(name, limits[name], scores[name], (untuned or {}).get(name))
    return None


def _breach_text(name: str, limit: Limit, score: float, untuned: float | None) -> str:
    lowest = None if limit.min is None else _bound(limit.min, untuned)
    if lowest is not None and score < lowest:
        given = limit.min
        side = "below"
    else:
        given = limit.max
        side = "above"
    assert given is not None
    text = f"its {name} of {score_text(score)} is {side} the limit of {score_text(_bound(given, untuned))}"
    if isinstance(given, str):
        text += f" ({value_text(given)} from the untuned {score_text(untuned)})"
    return text


def measurable(limits: Limits, untuned: Untuned) -> dict[str, Limit]:
    """Returns the limits, without those that are a change from the untuned model until that has been scored."""
    return {name: limit for name, limit in limits.items() if name in (untuned or {}) or not limit.is_relative}


def rank_within(objective: Objective, limits: Limits, scores: Mapping[str, Any], untuned: Untuned) -> Rank:
    """Ranks one trial's evaluations. Lower is better, and any within the limits beats all that are past one."""
    is_past = breach(measurable(limits, untuned), scores, untuned) is not None
    return is_past, *objective.rank(scores)
