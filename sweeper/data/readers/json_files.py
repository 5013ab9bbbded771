"""JSON Lines, JSON arrays and objects that hold a table, one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweeper.data.readers.decoding import open_text
from sweeper.data.rows.row import (
    CHAT_COLUMNS,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    SPEAKER_KEYS,
    Literal,
    Recognises,
    Row,
    TooLarge,
    Warn,
    check_nesting,
    column_key,
    too_large,
)
from sweeper.errors import InputError

_DECODER = json.JSONDecoder(parse_float=Literal, parse_int=Literal, parse_constant=lambda _: None, strict=False)
_GAP = re.compile(r"[\s,\ufeff]*")
_ROWS = re.compile(rf'\[\s*\{{(?!\s*"(?:{"|".join(SPEAKER_KEYS)}|content|parts)")')  # objects that are not turns
_WRAPPED = re.compile(r'\{\s*"(?:data|rows|examples|records|train)"\s*:\s*' + _ROWS.pattern)
_CHUNK = 1 << 20


def looks_like_json(head: str) -> bool:
    """Prose may begin with a bracket too: `[[Home]]`, or `["Hello," she said]`."""
    if re.match(r"\s*(\[\s*){1,2}[\"\]]", head):
        try:
            return not head.strip()[_DECODER.raw_decode(head.strip())[1] :].partition("\n")[0].strip(" \t,")
        except json.JSONDecodeError as error:
            return _is_cut(error, head.strip()) and len(head) > 4000
        except RecursionError:
            return True
    return re.match(r'\s*(\[\s*){0,2}\{\s*["}]', head) is not None


def _is_cut(error: json.JSONDecodeError, text: str) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


def parse_json(text: str) -> Any:
    return _DECODER.decode(text)


def read_json(path: Path, encoding: str, recognises: Recognises, warn: Warn) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        scanner = _Scanner(file, path)
        wraps, lone = scanner.survey()
    if lone and (columns := _as_columns(lone, path)):
        check_nesting(lone, str(path))
        for number, cells in enumerate(zip(*columns.values(), strict=True), start=1):
            yield Row(f"{path}, row {number}", dict(zip(columns, cells, strict=True)))
        return
    wraps = wraps or bool(lone and not recognises(list(lone)) and any(map(_holds_rows, lone.values())))
    with open_text(path, encoding) as file:
        scanner = _Scanner(file, path)
        for line, value in scanner.wrapped_values(warn) if wraps else scanner.values():
            place = f"{path}:{line}"
            if isinstance(value, dict | list):
                check_nesting(value, place)
            if isinstance(value, dict):
                if value:
                    yield Row(place, value)
            elif type(value) in (list, str):
                yield Row(place, {"messages" if isinstance(value, list) else "text": value})
            elif value is not None:
                raise InputError(f"{place}: expected a JSON object, not {value}.")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(column_key(name) in SPEAKER_KEYS for name in value)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not _is_turn(value[0])


def _as_columns(table: dict[str, Any], path: Path) -> dict[str, list[Any]] | None:
    """A file's only object, if it is a table by columns: as `datasets` and pandas write one."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        table = {str(name): [row[at] for row in rows if at < len(row)] for at, name in enumerate(names)}
    elif all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in table.values()):
        labels = dict.fromkeys(label for column in table.values() for label in column)
        return {name: [column.get(label) for label in labels] for name, column in table.items()}
    if not all(isinstance(column, list) and column for column in table.values()):
        return None
    for name, column in table.items():
        is_one_chat = column_key(name) in CHAT_COLUMNS and not str(column[0]).lstrip().startswith("[")
        if is_one_chat or isinstance(column[0], dict):
            return None
    if len({len(column) for column in table.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(column):,}" for name, column in table.items())
        raise InputError(f"{path}: the columns are not equally long: {sizes}.")
    return table


class _Scanner:
    def __init__(self, file: IO[str], path: Path) -> None:
        self.file = file
        self.path = path
        self.text = ""
        self.position = 0
        self.line = 1

    def survey(self) -> tuple[bool, dict[str, Any] | None]:
        """Whether the first object can only be a wrapper around the rows; and that object, if it is all there is."""
        if self.peek() != "{":
            return False, None
        if _WRAPPED.match(self.ahead()):
            return True, None
        try:
            first = self.value()
        except TooLarge:
            if _ROWS.search(self.ahead()):
                return True, None
            raise
        return False, None if self.peek() else first

    def values(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            first, _, rest = self.ahead(_CHUNK).partition("\n") if self.peek() == "[" else ("", "", "")
            # A leading [ opens the file's rows, unless each line is a list: then each is one conversation.
            if not first or (first.rstrip().endswith("]") and rest.lstrip().startswith("[")):
                break
            yield from self.items()
        while self.peek():
            yield self.line, self.value()

    def items(self) -> Iterator[tuple[int, Any]]:
        self.advance(self.position + 1)
        while (following := self.peek()) != "]":
            if not following:
                raise InputError(f"{self.path}:{self.line}: the JSON array is never closed. Was the file cut short?")
            yield self.line, self.value()
        self.advance(self.position + 1)

    def wrapped_values(self, warn: Warn) -> Iterator[tuple[int, Any]]:
        """The rows under the one key that holds a list of objects."""
        holder, beside = None, []
        while following := self.peek():
            if following in "{}":
                self.advance(self.position + 1)
                continue
            name = self.value()
            if self.peek() != ":":
                raise InputError(f"{self.path}:{self.line}: not valid JSON: Expecting ':' delimiter.")
            self.advance(self.position + 1)
            if not (self.peek() and _ROWS.match(self.ahead())):
                beside.append(str(name))
                self.value()
            elif holder in (None, name):
                holder = name
                yield from self.items()
            else:
                raise InputError(
                    f"{self.path}:{self.line}: both {holder} and {name} hold rows. Save each as a file of its own."
                )
        if holder is None:
            raise too_large(f"{self.path}:1")
        if beside:
            warn(f"{self.path}: the rows are under {holder}. Beside it, not read: {', '.join(beside[:30])}.")

    def read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def ahead(self, size: int = 4096) -> str:
        while len(self.text) - self.position < size and self.read_more():
            pass
        return self.text[self.position : self.position + size]

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        while True:
            gap = _GAP.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]

    def value(self) -> Any:
        place = f"{self.path}:{self.line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except RecursionError:
                raise InputError(f"{place}: this row is nested more than {MAX_NESTING} levels deep.") from None
            except json.JSONDecodeError as error:
                cut_by_buffer = _is_cut(error, self.text)
                if cut_by_buffer and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(place) from None
                if not (cut_by_buffer and self.read_more()):
                    raise InputError(f"{place}: this row is not valid JSON: {error.msg.removesuffix(' at')}.") from None
            else:
                if end - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(place)
                self.advance(end)
                return value
