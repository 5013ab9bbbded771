"""The search space: a range or a list of choices for each searched name."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from sweeper.spec.values import Number, Positive, Section, Text
from sweeper.wording import value_text


class Range(Section):
    low: Number
    high: Number
    log: bool = False
    step: Positive | None = None
    integer: bool | None = None
    """Follows the setting's type. For a script's own names, true when the bounds are written as whole numbers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"has low ({self.low:g}) above high ({self.high:g}). Swap them")
        if self.log and self.low <= 0:
            raise ValueError("needs low above 0 for log: true. Raise low, or drop log")
        if self.log and self.step is not None:
            raise ValueError("cannot have both log and step. Drop one, or list the values")
        if self.integer and any(number % 1 for number in (self.low, self.high, self.step or 1)):
            raise ValueError("takes whole numbers, so low, high and step must be whole")
        return self

    def size(self) -> float:
        if self.low == self.high:
            return 1
        if self.step is None and not self.integer:
            return math.inf
        return int((Decimal(str(self.high)) - Decimal(str(self.low))) / Decimal(str(self.step or 1))) + 1

    def at(self, index: int) -> float:
        """The value `index` steps above `low`, without binary rounding: 0.3, not 0.30000000000000004."""
        value = Decimal(str(self.low)) + index * Decimal(str(self.step or 1))
        return int(value) if self.integer else float(value)

    def snap(self, value: float) -> float:
        """The nearest value in the range."""
        if self.size() == math.inf:
            return min(max(float(value), self.low), self.high)
        return self.at(min(max(round((value - self.low) / (self.step or 1)), 0), int(self.size()) - 1))


def _choices(value: Any) -> Any:
    if not isinstance(value, list) or not value:
        raise ValueError("must be a list of choices, such as [8, 16], or a range, such as {low: 1e-5, high: 1e-3}")
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("may hold only finite numbers, text, true, false, null and lists of those") from None
    for index, choice in enumerate(value):
        if choice in value[:index]:
            raise ValueError(f"lists {choice} twice. Remove one")
    return value


Dimension = Annotated[
    Annotated[Range, Tag("<range>")] | Annotated[list[Any], BeforeValidator(_choices), Tag("<choices>")],
    Discriminator(lambda value: "<range>" if isinstance(value, dict | Range) else "<choices>"),
]
Space = dict[str, Dimension]


def as_dimension(given: Any) -> Any:
    """In a variant, a fixed value is a list of one."""
    is_range = isinstance(given, Range) or (isinstance(given, dict) and given.keys() & {"low", "high", "min", "max"})
    return given if is_range or (isinstance(given, list) and given) else [given]


class OneOf(Section):
    one_of: Annotated[dict[Text, Space], Field(min_length=1)]


def _is_one_of(value: Any) -> bool:
    return isinstance(value, OneOf) or (isinstance(value, dict) and "one_of" in value)


Search = dict[
    str,
    Annotated[
        Annotated[OneOf, Tag("<variants>")] | Annotated[Dimension, Tag("<dimension>")],
        Discriminator(lambda value: "<variants>" if _is_one_of(value) else "<dimension>"),
    ],
]


def point_id(params: Mapping[str, Any]) -> str:
    return repr(sorted(params.items()))


def is_ordered(choices: list[Any]) -> bool:
    return all(type(choice) in (int, float) for choice in choices)


def size_of(dimension: Dimension) -> float:
    return dimension.size() if isinstance(dimension, Range) else len(dimension)


def space_size(space: Space) -> float:
    return math.prod(size_of(dimension) for dimension in space.values())


def contains(dimension: Dimension, value: Any) -> bool:
    if not isinstance(dimension, Range):
        return value in dimension
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    return is_number and math.isclose(dimension.snap(value), value, rel_tol=1e-12)


def describe(dimension: Dimension) -> str:
    if not isinstance(dimension, Range):
        return json.dumps(dimension, ensure_ascii=False)
    step = f" in steps of {value_text(dimension.step)}" if dimension.step else ""
    return f"{value_text(dimension.low)} to {value_text(dimension.high)}{step}{' (log)' if dimension.log else ''}"


def extremes(space: Space) -> list[dict[str, Any]]:
    """The point with every value at its lowest, then the one with all at their highest. A longer list is higher."""

    def ends(dimension: Dimension) -> tuple[Any, Any]:
        if isinstance(dimension, Range):
            return dimension.snap(dimension.low), dimension.snap(dimension.high)
        order = sorted(dimension, key=_weight)
        return order[0], order[-1]

    low, high = ({name: ends(dimension)[end] for name, dimension in space.items()} for end in (0, 1))
    return [low] if low == high else [low, high]


def _weight(choice: Any) -> float:
    if isinstance(choice, int | float):
        return choice
    return len(choice) if isinstance(choice, list) else math.inf if choice == "all-linear" else 0
