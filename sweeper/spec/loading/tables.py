"""Writes each table of rows that a Python program holds in memory to a file, which is named by its content."""

import datetime
import enum
import hashlib
import json
import math
import numbers
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.inputs import cells
from sweeper.spec.settings import HubSource, Spec

_SOURCES = ("train", "eval", "test", "data", "data.train", "data.eval", "data.test")
_PRINTED = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, PurePath, enum.Enum)
_LARGEST_EXACT = 2**53  # above it, a float no longer tells which integer it was


def on_disk(values: Any, output_dir: Any) -> Any:
    """Returns `values` with a path in the place of each DataFrame, Dataset, or source that is a list of dicts."""
    tables: list[Any] = []
    _replace_tables(values, tables.append)
    integer_columns = _integer_columns([table for table in tables if _is_frame(table)])

    def write(table: Any) -> str:
        folder = Path(output_dir or Spec.model_fields["output_dir"].default)
        return _write_rows(_rows(table, integer_columns), folder)

    return _replace_tables(values, write)


def _replace_tables(values: Any, replacement: Callable[[Any], Any], name: Any = None) -> Any:
    if _is_frame(values) or hasattr(values, "column_names") or (name in _SOURCES and _holds_rows(values)):
        return replacement(values)
    if isinstance(values, Mapping):
        return {key: _replace_tables(item, replacement, key) for key, item in values.items()}
    if isinstance(values, list | tuple):
        return [_replace_tables(item, replacement, name) for item in values]
    return values


def _is_frame(value: Any) -> bool:
    return hasattr(value, "iloc")


def _holds_rows(value: Any) -> bool:
    """Returns whether the value is a list of rows, as opposed to a list of sources."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if not isinstance(first, Mapping):
        return False
    is_hub_source = "hub" in first or first.keys() <= HubSource.model_fields.keys()
    return not is_hub_source


def _integer_columns(frames: list[Any]) -> set[Any]:
    """Returns the names of the columns that pandas turned from integers into floats, to make room for a NaN.

    A spec's frames are judged together. They are often slices of one, and an answer must read the same in each.
    """
    with_gaps = set()
    with_fractions = set()
    for frame in frames:
        if frame.ndim != 2 or not frame.columns.is_unique or frame.columns.nlevels > 1:
            raise InputError("A DataFrame of rows needs a name of its own for each column.")
        for name, column in frame.items():
            if not _has_plain_floats(column):
                continue
            given = column.dropna()
            if len(given) < len(column):
                with_gaps.add(name)
            is_whole = given.abs().lt(_LARGEST_EXACT) & given.mod(1).eq(0)
            if not is_whole.all():
                with_fractions.add(name)
    return with_gaps - with_fractions


def _has_plain_floats(column: Any) -> bool:
    """Returns whether the column has NumPy's floats.

    pandas' own `Float64` and its like are chosen on purpose: integers with gaps have a type of their own there.
    """
    return str(column.dtype) == "float64"


def _rows(table: Any, integer_columns: set[Any]) -> Iterable[Any]:
    if _is_frame(table):
        columns = {name: _column_cells(column, name in integer_columns) for name, column in table.items()}
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if isinstance(table, Mapping):
        raise InputError(f"This is a DatasetDict. Give one of its splits: {', '.join(map(str, table))}.")
    if hasattr(table, "features"):
        return _dataset_rows(table)
    if hasattr(table, "to_pylist"):
        return _arrow_rows(table)
    return list(table)


def _column_cells(column: Any, holds_integers: bool) -> Iterable[Any]:
    if holds_integers and _has_plain_floats(column):
        return list(column.astype("Int64").array)
    if hasattr(column.dtype, "pyarrow_dtype"):
        import pyarrow

        return [row["cell"] for row in _arrow_rows(pyarrow.table({"cell": pyarrow.array(column)}))]
    if hasattr(column.dtype, "categories"):
        categories = list(_column_cells(column.dtype.categories.to_series(), holds_integers=False))
        return [categories[code] if code >= 0 else None for code in column.cat.codes]
    if column.dtype.kind in "mM":  # pandas shows no time of day in a column where no cell has one
        return list(column.astype(str).where(column.notna(), None))
    return list(column.array)  # the column itself would hand over each float in 64 bits


def _arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    kinds = {field.name: field.type for field in table.schema}
    for row in table.to_pylist(maps_as_pydicts="lossy"):
        yield {name: cells.from_arrow(value, kinds[name], json.loads) for name, value in row.items()}


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields the rows of a `datasets.Dataset`, with each class label as its name."""
    names_by_column = cells.class_names(dataset.features or {})
    for number, row in enumerate(_unformatted_rows(dataset), start=1):
        yield cells.with_class_names(row, names_by_column, f"row {number}")


def _unformatted_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields a dataset's rows as Arrow holds them. A format such as `numpy` is ignored, since it narrows the floats."""
    shown = getattr(dataset, "format", None)
    if dataset.features is None or (shown and shown["type"] == "custom"):  # no Arrow table holds these rows
        yield from dataset
        return
    if shown and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    for batch in dataset.with_format("arrow").iter(256):
        yield from _arrow_rows(batch)


def _as_json(value: Any) -> Any:
    """Returns a cell in JSON's types.

    A value with no text is only marked: it is an error once its column is read, and many columns never are.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {_as_key(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes | bytearray):
        text = cells.decoded(bytes(value))
        if isinstance(text, str):
            return text
        return {cells.NO_TEXT: cells.without_text(text)}
    return _scalar_as_json(value)


def _scalar_as_json(value: Any) -> Any:
    """Converts floats and NumPy's scalars. They come before the rest, which costs an import of pandas."""
    import numpy as np

    if isinstance(value, float | np.floating):
        if math.isinf(value):
            return str(value)
        return cells.as_printed(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.isnat(value):
            return None
        return str(value)
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    return _other_as_json(value)


def _other_as_json(value: Any) -> Any:
    import numpy as np
    import pandas

    if value is pandas.NA or value is pandas.NaT or value is np.ma.masked:
        return None
    if isinstance(value, (*_PRINTED, pandas.Period, pandas.Interval)):
        return str(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return _as_json(value[()])
        return _as_json(list(value))
    if hasattr(value, "tolist") and hasattr(value, "__array__") and not isinstance(value, np.generic):
        return _as_json(np.asarray(value))  # such as a tensor
    return {cells.NO_TEXT: f"a value of type {type(value).__name__}"}


def _as_key(name: Any) -> str:
    return str(cells.decoded(name))


def _line(number: int, row: Any) -> str:
    try:
        return json.dumps(_as_json(row)) + "\n"
    except RecursionError:
        raise InputError(f"Row {number} of the rows in memory holds itself, or is nested too deeply.") from None
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that NumPy cannot take
        raise InputError(f"Row {number} of the rows in memory cannot be written as JSON: {error}") from None


def _write_rows(rows: Iterable[Any], output_dir: Path) -> str:
    """Writes the rows as JSON lines, unless that file is already there, and returns its path."""
    content = "".join(_line(number, row) for number, row in enumerate(rows, start=1)).encode()
    path = output_dir.expanduser().absolute() / "_rows" / f"{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(path)
