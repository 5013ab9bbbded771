"""The kinds of value that settings take, each refusing bad input in one plain sentence."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def with_value(self, name: str, value: Any) -> Self:
        """Returns a copy in which the setting with that dotted name is changed."""
        first, _, rest = name.partition(".")
        if rest:
            value = getattr(self, first).with_value(rest, value)
        return self.model_copy(update={first: value})


def either(expected: str) -> WrapValidator:
    """Replaces a union's one error per branch with a single description of what is allowed."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate)


def _not_a_switch(value: Any) -> Any:
    """Refuses true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _duration(value: Any) -> Any:
    """Turns text such as `1h30m` into seconds."""
    if not isinstance(value, str):
        return _not_a_switch(value)
    text = value.replace(" ", "").lower()
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", text):
        raise ValueError("must be a duration such as 90s, 20m or 12h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)([smhd])", text))


def _size(value: Any) -> Any:
    """Turns text such as `40GiB` into bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", str(value).lower())
    if match and match[2] in _BYTES:
        return int(float(match[1]) * _BYTES[match[2]])
    if isinstance(value, int) and value >= 2**20:
        return value
    raise ValueError("must be a size with a unit, such as 40GiB")


def _listed(value: Any) -> Any:
    """Turns a single value into a list of one."""
    if isinstance(value, str | int | float):
        return [value]
    return value


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Fractions = Annotated[list[Annotated[Number, Field(gt=0, le=1)]], BeforeValidator(_listed)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_duration)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_size)]
AutoSwitch = Annotated[Literal["auto"] | bool, either("auto, true or false")]
