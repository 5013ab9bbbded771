"""Reads the cells of typed tables, in memory or in Arrow's files, as their owner sees them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from sweeper.errors import InputError

# The one key of an object that stands, in a file of rows, for a value that has no text. It holds what that value was.
NO_TEXT = "sweeper:no_text"


def from_arrow(value: Any, kind: Any, parse_json: Callable[[str], Any]) -> Any:
    """Undoes what Arrow did to a value of the type `kind`.

    Arrow gives each object every key that any row has, as null. It keeps values of mixed types as JSON text, and hands
    Python every float in 64 bits.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value)
    if isinstance(value, bytes):
        return decoded(value)
    if isinstance(value, float):
        return _float_from_arrow(value, kind)
    if isinstance(value, list):
        item_kind = getattr(getattr(kind, "storage_type", kind), "value_type", None)
        return [from_arrow(item, item_kind, parse_json) for item in value]
    if isinstance(value, dict):
        return _object_from_arrow(value, kind, parse_json)
    return value


def _object_from_arrow(value: dict[Any, Any], kind: Any, parse_json: Callable[[str], Any]) -> dict[Any, Any]:
    if hasattr(kind, "item_type"):  # a map
        return {decoded(name): from_arrow(item, kind.item_type, parse_json) for name, item in value.items()}
    if hasattr(kind, "field"):  # a struct
        given = {name: item for name, item in value.items() if item is not None}
        return {name: from_arrow(item, kind.field(name).type, parse_json) for name, item in given.items()}
    return value


def _float_from_arrow(value: float, kind: Any) -> float | None:
    import numpy as np

    kind = getattr(kind, "value_type", kind)  # a column of categories has the type of its indices too
    narrow = {"halffloat": np.float16, "float": np.float32}.get(str(kind))
    if narrow:
        return as_printed(narrow(value))
    return as_printed(value)


def as_printed(number: Any) -> float | None:
    """Returns a float of any width with the digits that it prints, so a 32-bit 0.1 is 0.1. NaN is a missing value."""
    return None if math.isnan(number) else float(str(number))


def decoded(value: Any) -> Any:
    """Returns bytes as text if they are UTF-8, and anything else as it is."""
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def without_text(value: Any) -> str | None:
    """Names the first thing in a cell that has no text to be trained on, if there is one."""
    if isinstance(value, bytes):
        return "bytes that are not UTF-8"
    if isinstance(value, dict):
        return value.get(NO_TEXT) or without_text(list(value.values()))
    if isinstance(value, list):
        return next(filter(None, map(without_text, value)), None)
    return None


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the names of the classes in each column of a dataset that holds a class label, or a list of them."""
    names = {}
    for column, feature in features.items():
        item = getattr(feature, "feature", feature)
        if hasattr(item, "int2str"):
            names[column] = item.names
    return names


def with_class_names(row: dict[str, Any], names_by_column: Mapping[str, list[str]], place: str) -> dict[str, Any]:
    """Returns the row with names in place of its classes' numbers: a model should learn "positive", not 1."""
    named = dict(row)
    for column in names_by_column.keys() & row.keys():
        named[column] = _named(row[column], names_by_column[column], f"{place}: {column}")
    return named


def _named(label: Any, names: list[str], where: str) -> Any:
    if isinstance(label, list):
        items = [_named(item, names, where) for item in label]
        return None if None in items else items
    if not isinstance(label, int):
        return label
    if label >= len(names):
        raise InputError(f"{where} is {label}, but only the classes up to {len(names) - 1} have names.")
    return names[label] if label >= 0 else None  # a test set hides its labels as -1
