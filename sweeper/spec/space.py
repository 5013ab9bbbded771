"""The search space: a range or a list of choices for each searched name."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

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
        """Returns the number of values, which is infinite for a continuous range."""
        if self.low == self.high:
            return 1
        if self.step is None and not self.integer:
            return math.inf
        width = Decimal(str(self.high)) - Decimal(str(self.low))
        return int(width / Decimal(str(self.step or 1))) + 1

    def at(self, index: int) -> float:
        """Returns the value `index` steps above `low`, without binary rounding: 0.3, not 0.30000000000000004."""
        value = Decimal(str(self.low)) + index * Decimal(str(self.step or 1))
        return int(value) if self.integer else float(value)

    def snap(self, value: float) -> float:
        """Returns the nearest value in the range."""
        if self.size() == math.inf:
            return min(max(float(value), self.low), self.high)
        index = round((value - self.low) / (self.step or 1))
        last = int(self.size()) - 1
        return self.at(min(max(index, 0), last))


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


def _dimension_tag(value: Any) -> str:
    return "<range>" if isinstance(value, dict | Range) else "<choices>"


Dimension = Annotated[
    Annotated[Range, Tag("<range>")] | Annotated[list[Any], BeforeValidator(_choices), Tag("<choices>")],
    Discriminator(_dimension_tag),
]
Space = dict[str, Dimension]


def as_dimension(given: Any) -> Any:
    """Returns a range or a list of choices as it is, and a variant's fixed value as a list of one."""
    if isinstance(given, Range):
        return given
    if isinstance(given, dict) and given.keys() & {"low", "high", "min", "max"}:
        return given
    if isinstance(given, list) and given:
        return given
    return [given]


def _allow_fixed_values(schema: dict[str, Any]) -> None:
    """Widens the JSON Schema of a `one_of`, whose fixed values the loader turns into lists before it validates."""
    schema["properties"]["one_of"] = {"type": "object"}


class OneOf(Section):
    model_config = ConfigDict(json_schema_extra=_allow_fixed_values)

    one_of: Annotated[dict[Text, Space], Field(min_length=1)]


def _search_tag(value: Any) -> str:
    if isinstance(value, OneOf) or (isinstance(value, dict) and "one_of" in value):
        return "<variants>"
    return "<dimension>"


Search = dict[
    str,
    Annotated[
        Annotated[OneOf, Tag("<variants>")] | Annotated[Dimension, Tag("<dimension>")],
        Discriminator(_search_tag),
    ],
]


def point_id(params: Mapping[str, Any]) -> str:
    """Returns text that is the same for equal points, whatever the order of their names."""
    return repr(sorted(params.items()))


def is_ordered(choices: list[Any]) -> bool:
    """Tells whether the choices are all numbers."""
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
    """Returns a dimension as messages show it, such as `[8, 16]` or `1e-05 to 0.001 (log)`."""
    if not isinstance(dimension, Range):
        return json.dumps(dimension, ensure_ascii=False)
    text = f"{value_text(dimension.low)} to {value_text(dimension.high)}"
    if dimension.step:
        text += f" in steps of {value_text(dimension.step)}"
    if dimension.log:
        text += " (log)"
    return text


def extremes(space: Space) -> list[dict[str, Any]]:
    """Returns the point with every value at its lowest and, if it differs, the one with all at their highest."""
    lowest = {}
    highest = {}
    for name, dimension in space.items():
        lowest[name], highest[name] = _ends(dimension)
    if lowest == highest:
        return [lowest]
    return [lowest, highest]


def _ends(dimension: Dimension) -> tuple[Any, Any]:
    if isinstance(dimension, Range):
        return dimension.snap(dimension.low), dimension.snap(dimension.high)
    ordered = sorted(dimension, key=_magnitude)
    return ordered[0], ordered[-1]


def _magnitude(choice: Any) -> float:
    """Orders choices: a number by its value, a list by its length, and `all-linear` above any list of layers."""
    if isinstance(choice, int | float):
        return choice
    if isinstance(choice, list):
        return len(choice)
    if choice == "all-linear":
        return math.inf
    return 0
