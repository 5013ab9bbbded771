"""How a budget is written: in full trials, or in device time. `search/budget` knows what is left of one."""

from typing import Annotated

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from sweeper.errors import InputError
from sweeper.spec.values import Duration, Number, either

_DURATION = TypeAdapter(Duration)


def _is_duration(text: str) -> str:
    _DURATION.validate_python(text)
    return text


_EXPECTED = "a number of full trials, at least 1, or device time such as 12h"
Budget = Annotated[
    Annotated[Number, Field(ge=1, allow_inf_nan=False)] | Annotated[str, AfterValidator(_is_duration)],
    either(_EXPECTED),
]


def checked_budget(given: float | str | None) -> float | str | None:
    """Returns a budget that does not come from a spec, once it has passed the same check."""
    if given is None:
        return None
    try:
        return TypeAdapter[float | str](Budget).validate_python(given)
    except ValidationError:
        raise InputError(f"budget must be {_EXPECTED}, not {given}.") from None


def device_hours(budget: str) -> float:
    """Returns a budget of device time, such as `90m`, in hours."""
    return float(_DURATION.validate_python(budget)) / 3600
