"""Reads JSON Lines, JSON arrays, and objects that hold the rows under a key or as columns."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers import json_scanner
from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.decoding import open_text
from sweeper.data.readers.json_scanner import Scanner
from sweeper.data.rows.row import (
    CHAT_COLUMNS,
    SPEAKER_KEYS,
    JsonNumber,
    Row,
    TooLarge,
    Warn,
    check_nesting,
    column_key,
    too_large,
)
from sweeper.errors import InputError

SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROWS = re.compile(rf'\[\s*\{{(?!\s*"(?:{"|".join(SPEAKER_KEYS)}|content|parts)")')  # objects that are not turns
_WRAPPED = re.compile(r'\{\s*"(?:data|rows|examples|records|train)"\s*:\s*' + _ROWS.pattern)
_OPENS_OBJECT = re.compile(r'\s*(\[\s*){0,2}\{\s*["}]')
_OPENS_LIST_OF_TEXTS = re.compile(r'\s*(\[\s*){1,2}["\]]')


def is_named_json(file: DataFile) -> bool:
    return file.suffix in SUFFIXES


def looks_like_json(file: DataFile) -> bool:
    """Tells JSON by its start. Prose may begin with a bracket too: `[[Home]]`, or `["Hello," she said]`."""
    if not _OPENS_LIST_OF_TEXTS.match(file.head):
        return _OPENS_OBJECT.match(file.head) is not None
    text = file.head.strip()
    try:
        _, end = json_scanner.DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        return json_scanner.is_cut_short(error, text) and len(file.head) > 4000
    except RecursionError:
        return True
    rest_of_line = text[end:].partition("\n")[0]
    return not rest_of_line.strip(" \t,")


def read_json(file: DataFile) -> Iterator[Row]:
    with open_text(file.path, file.encoding) as stream:
        is_wrapped, only_object = _survey(Scanner(stream, file.path))
    if only_object:
        columns = _as_columns(only_object, file.path)
        if columns:
            check_nesting(only_object, str(file.path))
            yield from _rows_of_columns(columns, file.path)
            return
        is_one_row = file.recognises is not None and file.recognises(list(only_object))
        is_wrapped = not is_one_row and any(map(_holds_rows, only_object.values()))
    with open_text(file.path, file.encoding) as stream:
        scanner = Scanner(stream, file.path)
        values = _wrapped_values(scanner, file.warn) if is_wrapped else _values(scanner)
        for line, value in values:
            row = _as_row(value, f"{file.path}:{line}")
            if row:
                yield row


def _survey(scanner: Scanner) -> tuple[bool, dict[str, Any] | None]:
    """Returns whether the first object can only be a wrapper of the rows; and that object, if it is all there is."""
    if scanner.peek() != "{":
        return False, None
    if _WRAPPED.match(scanner.ahead()):
        return True, None
    try:
        first = scanner.value()
    except TooLarge:
        if _ROWS.search(scanner.ahead()):
            return True, None
        raise
    if scanner.peek():
        return False, None
    return False, first


def _as_row(value: Any, place: str) -> Row | None:
    """Returns the row of a JSON value, or None for null or an empty object. A list is a conversation."""
    if value is None or value == {}:
        return None
    if isinstance(value, dict):
        check_nesting(value, place)
        return Row(place, value)
    if isinstance(value, list):
        check_nesting(value, place)
        return Row(place, {"messages": value})
    if isinstance(value, str) and not isinstance(value, JsonNumber):
        return Row(place, {"text": value})
    raise InputError(f"{place}: expected a JSON object, not {value}.")


def _values(scanner: Scanner) -> Iterator[tuple[int, Any]]:
    """Yields each row of an array or of JSON Lines, with its line."""
    while _opens_array_of_rows(scanner):
        yield from scanner.items()
    while scanner.peek():
        yield scanner.line, scanner.value()


def _opens_array_of_rows(scanner: Scanner) -> bool:
    """Returns whether a `[` here opens the file's rows. If each line is a list, each is one conversation instead."""
    if scanner.peek() != "[":
        return False
    first_line, _, rest = scanner.ahead(json_scanner.CHUNK).partition("\n")
    is_list_per_line = first_line.rstrip().endswith("]") and rest.lstrip().startswith("[")
    return not is_list_per_line


def _wrapped_values(scanner: Scanner, warn: Warn) -> Iterator[tuple[int, Any]]:
    """Yields each row under the one key that holds a list of objects, with its line."""
    rows_key = None
    other_keys = []
    for key in _keys(scanner):
        if not (scanner.peek() and _ROWS.match(scanner.ahead())):
            other_keys.append(str(key))
            scanner.value()
        elif rows_key in (None, key):
            rows_key = key
            yield from scanner.items()
        else:
            raise InputError(f"{scanner.place}: both {rows_key} and {key} hold rows. Save each as a file of its own.")
    if rows_key is None:
        raise too_large(f"{scanner.path}:1")
    if other_keys:
        warn(f"{scanner.path}: the rows are under {rows_key}. Beside it, not read: {', '.join(other_keys[:30])}.")


def _keys(scanner: Scanner) -> Iterator[Any]:
    """Yields the keys of the file's outer objects. The caller moves the scanner past each one's value."""
    while scanner.peek():
        if scanner.peek() in "{}":
            scanner.skip_character()
            continue
        key = scanner.value()
        if scanner.peek() != ":":
            raise InputError(f"{scanner.place}: not valid JSON: Expecting ':' delimiter.")
        scanner.skip_character()
        yield key


def _holds_rows(value: Any) -> bool:
    """Returns whether `value` is a list of objects, and not of a conversation's turns."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return not any(column_key(name) in SPEAKER_KEYS for name in value[0])


def _as_columns(table: dict[str, Any], path: Path) -> dict[str, list[Any]] | None:
    """Returns a file's only object as columns, if it is a table as `datasets` or pandas writes one."""
    if _is_header_and_rows(table):
        table = _transposed(table["columns"], table["data"])
    elif all(map(_is_indexed_column, table.values())):
        return _without_index(table)
    if not all(_is_column(name, cells) for name, cells in table.items()):
        return None
    if len({len(cells) for cells in table.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(cells):,}" for name, cells in table.items())
        raise InputError(f"{path}: the columns are not equally long: {sizes}.")
    return table


def _is_header_and_rows(table: dict[str, Any]) -> bool:
    """Tells what pandas writes with `orient="split"`."""
    rows = table.get("data")
    if not (isinstance(table.get("columns"), list) and isinstance(rows, list)):
        return False
    return all(isinstance(row, list) for row in rows)


def _transposed(names: list[Any], rows: list[list[Any]]) -> dict[str, list[Any]]:
    columns = {}
    for index, name in enumerate(names):
        columns[str(name)] = [row[index] for row in rows if index < len(row)]
    return columns


def _is_indexed_column(column: Any) -> bool:
    """Tells a column as pandas writes it by default: an object with each cell under its row's number."""
    return isinstance(column, dict) and bool(column) and all(map(str.isdigit, column))


def _without_index(table: dict[str, dict[str, Any]]) -> dict[str, list[Any]]:
    index: dict[str, None] = {}
    for column in table.values():
        index |= dict.fromkeys(column)
    return {name: list(map(column.get, index)) for name, column in table.items()}


def _is_column(name: str, cells: Any) -> bool:
    """Returns whether a list is a column of cells, and not a part of one row, such as a conversation's turns."""
    if not (isinstance(cells, list) and cells) or isinstance(cells[0], dict):
        return False
    is_one_chat = column_key(name) in CHAT_COLUMNS and not str(cells[0]).lstrip().startswith("[")
    return not is_one_chat


def _rows_of_columns(columns: dict[str, list[Any]], path: Path) -> Iterator[Row]:
    for number, cells in enumerate(zip(*columns.values(), strict=True), start=1):
        yield Row(f"{path}, row {number}", dict(zip(columns, cells, strict=True)))
