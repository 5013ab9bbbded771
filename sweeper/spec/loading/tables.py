"""Rows that a Python program holds in memory. Each table becomes a file, named by its content."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.settings import HubSource, Spec

_SOURCES = ("train", "eval", "test", "data", "data.train", "data.eval", "data.test")


def on_disk(values: Any, output_dir: Any, name: Any = None) -> Any:
    """`values`, with a path in the place of each DataFrame, Dataset, or source that is a list of dicts."""
    if hasattr(values, "iloc") or hasattr(values, "column_names") or (name in _SOURCES and _holds_rows(values)):
        return _written(_rows(values), Path(output_dir or Spec.model_fields["output_dir"].default))
    if isinstance(values, Mapping):
        return {key: on_disk(item, output_dir, key) for key, item in values.items()}
    return [on_disk(item, output_dir, name) for item in values] if isinstance(values, list | tuple) else values


def _holds_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and not ("hub" in first or first.keys() <= HubSource.model_fields.keys())


def _rows(table: Any) -> Iterable[Any]:
    if hasattr(table, "iloc"):
        if table.ndim != 2 or not table.columns.is_unique:
            raise InputError("A DataFrame of rows needs a name of its own for each column.")
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if isinstance(table, Mapping):
        raise InputError(f"This is a DatasetDict. Give one of its splits: {', '.join(map(str, table))}.")
    features = getattr(table, "features", None) or {}
    names = {column: each.names for column, each in features.items() if hasattr(each, "int2str")}
    if not names:
        return table
    return (
        row
        | {name: own[row[name]] if row[name] is not None and row[name] >= 0 else None for name, own in names.items()}
        for row in table
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _written(rows: Iterable[Any], output_dir: Path) -> str:
    try:
        content = "".join(json.dumps(row, default=_plain, allow_nan=False) + "\n" for row in rows).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"These rows cannot be written as JSON: {error}. Write a missing value as None.") from None
    path = output_dir.expanduser().absolute() / "_rows" / f"{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(path)
