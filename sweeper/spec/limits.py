"""Bounds on a trial's scores. A trial that is past one cannot win."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from sweeper.spec.values import Number, Section, either
from sweeper.wording import score_text, value_text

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


def _bound(given: str | float, untuned: float | None) -> float | None:
    if not isinstance(given, str):
        return given
    change = float(given.removesuffix("%"))
    return None if untuned is None else untuned + (abs(untuned) * change / 100 if given.endswith("%") else change)


def breach(limits: Mapping[str, Limit], scores: Mapping[str, Any], untuned: Mapping[str, float] | None) -> str | None:
    """Which limit these scores are past, in words. One that cannot be checked is not kept either."""
    for name, limit in limits.items():
        own, before = scores.get(name), (untuned or {}).get(name)
        for given, sign, side in ((limit.min, -1, "below"), (limit.max, 1, "above")):
            if given is None:
                continue
            if own is None or (bound := _bound(given, before)) is None:
                return f"{'it' if own is None else 'the untuned model'} has no {name}, which sweep.limits bounds"
            if sign * (own - bound) > 1e-9:
                source = f" ({value_text(given)} from the untuned {score_text(before)})" * isinstance(given, str)
                return f"its {name} of {score_text(own)} is {side} the limit of {score_text(bound)}{source}"
    return None
