"""Translates the parameters of a W&B sweep into ranges and lists of choices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from sweeper.errors import InputError, suggest
from sweeper.spec.loading.defaults import takes_integers
from sweeper.spec.loading.document import Document, Key, dotted

KEYS = {"value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma", "a", "b"}
SAMPLERS = {"grid": "grid", "random": "random", "bayes": "auto"}  # by W&B's `method`

_CHOICES = ("constant", "categorical", "categorical_w_probabilities")
_ROUNDABLE = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
_RANGES = ("int_uniform", "inv_log_uniform", "inv_log_uniform_values", *_ROUNDABLE)
_DISTRIBUTIONS = (*_CHOICES, *_RANGES, *(f"q_{name}" for name in _ROUNDABLE))
_MOST_LISTED = 32  # values that stand for a rounded log scale
_HALF = Decimal("0.5")


@dataclass(frozen=True)
class Translation:
    dimension: list[Any] | dict[str, Any]  # as `search` takes it
    difference: str | None = None  # how it is drawn otherwise than in W&B
    remark: str | None = None  # on what is the same, but may surprise


@dataclass(frozen=True)
class Parameter:
    """Holds what is written for one parameter, and where."""

    name: str  # dotted, if it is nested
    written: Any
    document: Document
    key: Key
    groups: tuple[str, ...] = ()  # the dotted names of the parameters that it is nested in

    def error(self, what: str) -> InputError:
        return self.document.error(self.key, f"{dotted(self.key)} {what}")

    def number(self, name: str, default: float | None = None) -> float:
        value = self.written.get(name, default)
        if value is None:
            raise self.error(f"has no {name}. Add it, or list its values.")
        if isinstance(value, bool) or not _is_finite(value):
            raise self.error(f"needs a number for {name}, such as 0.001.")
        return value if isinstance(value, int) else float(value)

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.number(name, default)
        if value <= 0:
            raise self.error(f"needs {name} above 0, not {value:g}. Raise it.")
        return value


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(float(value))
    except (TypeError, ValueError, OverflowError):
        return False


def parameters_in(written: dict[str, Any], document: Document, key: Key) -> Iterator[Parameter]:
    """Yields each parameter of the mapping at `key`, and each that is nested under a further `parameters`."""
    for name, entry in written.items():
        if not (isinstance(entry, dict) and isinstance(entry.get("parameters"), dict)):
            yield Parameter(name, entry, document, (*key, name))
            continue
        for inner in parameters_in(entry["parameters"], document, (*key, name, "parameters")):
            groups = (name, *(f"{name}.{group}" for group in inner.groups))
            yield Parameter(f"{name}.{inner.name}", inner.written, document, inner.key, groups)


def translate(parameter: Parameter) -> Translation:
    _check_keys(parameter)
    distribution = _distribution_of(parameter)
    if distribution in _CHOICES:
        return _choices(parameter)
    if distribution == "int_uniform":
        return Translation(_whole_range(parameter))
    low, high, difference = _bounds(parameter, distribution.removeprefix("q_"))
    is_log = "log_" in distribution
    remark = None
    if distribution.endswith("log_uniform"):
        remark = f"{distribution} takes min and max for exponents of e, so the values are {low:g} to {high:g}."
    if not distribution.startswith("q_"):
        return Translation(_range(parameter.name, float(low), float(high), is_log), difference, remark)
    dimension, rounding = _multiples(parameter, low, high, is_log)
    return Translation(dimension, " ".join(filter(None, [difference, rounding])) or None, remark)


def _check_keys(parameter: Parameter) -> None:
    written = parameter.written
    if not isinstance(written, dict) or not written:
        raise parameter.error("must be a mapping, such as {value: 8}, {values: [8, 16]} or {min: 8, max: 16}.")
    for name in written:
        if name not in KEYS:
            hint = suggest(name, [*sorted(KEYS), "parameters"])
            raise parameter.error(f"has {name}, which is no key of a W&B parameter. {hint}".strip())


def _distribution_of(parameter: Parameter) -> str:
    """Returns the distribution that is named, or else the one that W&B infers."""
    written = parameter.written
    named = written.get("distribution")
    if named is not None and named not in _DISTRIBUTIONS:
        raise parameter.error(f"cannot have the distribution {named}. {suggest(str(named), _DISTRIBUTIONS)}".strip())
    if written.keys() & {"value", "values"}:
        if named not in (None, *_CHOICES) or written.keys() & {"min", "max"}:
            raise parameter.error("has both values and a range. Remove one of them.")
        return "categorical"
    if named is not None:
        return str(named)
    is_whole = isinstance(parameter.number("min"), int) and isinstance(parameter.number("max"), int)
    if "q" in written:
        return "q_uniform"
    return "int_uniform" if is_whole else "uniform"


def _choices(parameter: Parameter) -> Translation:
    written = parameter.written
    if "value" in written and "values" not in written:
        return Translation([written["value"]])
    values = written.get("values")
    if "value" in written or not isinstance(values, list) or not values:
        raise parameter.error("needs either one value, or a list such as values: [8, 16].")
    distinct = [value for index, value in enumerate(values) if value not in values[:index]]
    if "probabilities" in written or len(distinct) < len(values):
        return Translation(distinct, "each value is listed once, and is as likely as any other.")
    return Translation(distinct)


def _min_and_max(parameter: Parameter) -> tuple[float, float]:
    low = parameter.number("min")
    high = parameter.number("max")
    if low > high:
        raise parameter.error(f"has min ({low:g}) above max ({high:g}). Swap them.")
    return low, high


def _whole_range(parameter: Parameter) -> dict[str, Any]:
    low, high = _min_and_max(parameter)
    if low % 1 or high % 1:
        raise parameter.error("is int_uniform, so min and max must be whole. For fractions, write uniform.")
    return _range(parameter.name, int(low), int(high))


def _bounds(parameter: Parameter, distribution: str) -> tuple[float, float, str | None]:
    """Returns the lowest and the highest value, and how the range differs from a distribution that is not even."""
    if distribution == "beta":
        return 0, 1, "sweeper has no beta distribution, and searches 0 to 1 evenly."
    if distribution.endswith("normal"):
        mean = parameter.number("mu", 0)
        spread = 2 * parameter.positive("sigma", 1)
        low = _tidy(mean - spread)
        high = _tidy(mean + spread)
        if distribution == "log_normal":
            low, high = _powers_of_e(parameter, low, high)
        return low, high, f"sweeper has no {distribution} distribution, and searches its central 95% evenly."
    low, high = _min_and_max(parameter)
    if distribution == "log_uniform":
        low, high = _powers_of_e(parameter, low, high)
    elif distribution == "inv_log_uniform":  # It bounds the logarithm of 1 / value.
        low, high = _powers_of_e(parameter, -high, -low)
    elif distribution != "uniform":
        parameter.positive("min")
    return low, high, None


def _powers_of_e(parameter: Parameter, low: float, high: float) -> tuple[float, float]:
    if max(abs(low), abs(high)) > 700:
        raise parameter.error("has exponents of e that no number can hold. For plain bounds, write log_uniform_values.")
    return _tidy(math.exp(low)), _tidy(math.exp(high))


def _tidy(number: float) -> float:
    return float(f"{number:.10g}")


def _multiples(parameter: Parameter, low: float, high: float, is_log: bool) -> tuple[Any, str | None]:
    """Returns the multiples of `q` to which the range's values round, and how they are drawn otherwise than in W&B."""
    q = Decimal(str(parameter.positive("q", 1)))
    first = math.floor(Decimal(str(low)) / q + _HALF)
    last = max(first, math.ceil(Decimal(str(high)) / q - _HALF))
    kind = float if q % 1 else int
    if not is_log:
        return _range(parameter.name, kind(first * q), kind(last * q), step=kind(q)), None
    if q == 1 and first > 0:
        return _range(parameter.name, first, last, is_log=True), None
    values = [kind(factor * q) for factor in _log_spaced(first, last)]
    listed = f"{len(values)} of the {last - first + 1:,} multiples of {q} are listed"
    return values, f"a log scale takes no step here, so {listed}, and each is as likely as any other."


def _log_spaced(first: int, last: int) -> list[int]:
    """Returns the whole numbers from first to last or, if they are many, some that are spread on a log scale."""
    if last - first < _MOST_LISTED:
        return list(range(first, last + 1))
    start = max(first, 1)
    spread = {round(start * (last / start) ** (index / (_MOST_LISTED - 1))) for index in range(_MOST_LISTED)}
    return sorted({first, *spread})


def _range(name: str, low: float, high: float, is_log: bool = False, step: float | None = None) -> dict[str, Any]:
    """Returns a range that is of whole numbers exactly if `low` is an int, whatever the parameter is called."""
    bounds: dict[str, Any] = {"low": low, "high": high}
    if is_log:
        bounds["log"] = True
    if step is not None:
        bounds["step"] = step
    is_whole = isinstance(low, int)
    if takes_integers(name, bounds) != is_whole:
        bounds["integer"] = is_whole
    return bounds
