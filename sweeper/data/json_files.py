"""JSON Lines and JSON arrays, one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweeper.data.decoding import open_text
from sweeper.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Literal, Row, check_nesting, too_large
from sweeper.errors import InputError

_DECODER = json.JSONDecoder(parse_float=Literal, parse_int=Literal, parse_constant=lambda _: None, strict=False)
_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPED = re.compile(r'\{\s*"(?:data|rows|examples|records|train)"\s*:\s*\[(?=\s*\{(?!\s*"(?:role|from|content)"))')
_CHUNK = 1 << 20


def looks_like_json(head: str) -> bool:
    return re.match(r'\s*(\{\s*["}]|\[\s*[{\["\]])', head) is not None


def parse_json(text: str) -> Any:
    return _DECODER.decode(text)


def read_json(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        scanner = _Scanner(file, path)
        for line, value in scanner.values():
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


class _Scanner:
    def __init__(self, file: IO[str], path: Path) -> None:
        self.file = file
        self.path = path
        self.text = ""
        self.position = 0
        self.line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = self.enter_array()
        while following := self.peek():
            if in_array and following == "]":
                self.advance(self.position + 1)
                if self.peek() == "}":
                    self.advance(self.position + 1)
                in_array = self.enter_array()
            else:
                yield self.line, self.value()
        if in_array:
            raise InputError(f"{self.path}:{self.line}: the JSON array is never closed. Was the file cut short?")

    def enter_array(self) -> bool:
        """A leading [ opens the file's rows, unless each line is a list: then each is one conversation."""
        if self.peek() == "[":
            first, _, rest = self.text[self.position : self.position + _CHUNK].partition("\n")
            if first.rstrip().endswith("]") and rest.lstrip().startswith("["):
                return False
            self.advance(self.position + 1)
            return True
        if wrapped := _WRAPPED.match(self.text, self.position):
            self.advance(wrapped.end())
        return wrapped is not None

    def read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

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
                cut_by_buffer = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_by_buffer and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(place) from None
                if not (cut_by_buffer and self.read_more()):
                    raise InputError(f"{place}: this row is not valid JSON: {error.msg.removesuffix(' at')}.") from None
            else:
                if end - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(place)
                self.advance(end)
                return value
