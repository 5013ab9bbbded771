"""Parses JSON one value at a time, so that a file of any size needs only one row's memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweeper.data.rows.row import MAX_NESTING, MAX_ROW_CHARACTERS, JsonNumber, too_large
from sweeper.errors import InputError

# Numbers stay as they were typed, and NaN and Infinity are missing values.
DECODER = json.JSONDecoder(parse_float=JsonNumber, parse_int=JsonNumber, parse_constant=lambda _: None, strict=False)
CHUNK = 1 << 20  # characters
_GAP = re.compile(r"[\s,\ufeff]*")


def parse_json(text: str) -> Any:
    return DECODER.decode(text)


def is_cut_short(error: json.JSONDecodeError, text: str) -> bool:
    """Returns whether the error may be only that `text` ends before the value does."""
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


class Scanner:
    """Moves through a file's text, which it reads in chunks, and keeps count of its lines."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.path = path
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def peek(self) -> str:
        """Skips white space and commas, and returns the next character. At the end of the file, it is empty."""
        while True:
            gap = _GAP.match(self._text, self._position)
            assert gap is not None  # it may be empty
            self._advance(gap.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip_character(self) -> None:
        self._advance(self._position + 1)

    def ahead(self, size: int = 4096) -> str:
        """Returns the next characters, without moving."""
        while len(self._text) - self._position < size:
            if not self._read_more():
                break
        return self._text[self._position : self._position + size]

    def value(self) -> Any:
        """Parses the value that begins here, and moves past it."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise InputError(f"{self.place}: this row is nested more than {MAX_NESTING} levels deep.") from None
            except json.JSONDecodeError as error:
                self._read_on_after(error)
        if end - self._position > MAX_ROW_CHARACTERS:
            raise too_large(self.place)
        self._advance(end)
        return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yields each item of the array that begins here, with its line, and moves past the array."""
        self.skip_character()
        while self.peek() != "]":
            if not self.peek():
                raise InputError(f"{self.place}: the JSON array is never closed. Was the file cut short?")
            yield self.line, self.value()
        self.skip_character()

    def _read_on_after(self, error: json.JSONDecodeError) -> None:
        """Reads more text if the value was only cut off by the end of the chunk. Otherwise the row is refused."""
        if is_cut_short(error, self._text):
            if len(self._text) - self._position > MAX_ROW_CHARACTERS:
                raise too_large(self.place) from None
            if self._read_more():
                return
        raise InputError(f"{self.place}: this row is not valid JSON: {error.msg.removesuffix(' at')}.") from None

    def _read_more(self) -> bool:
        """Adds a chunk, or doubles the text if that is more. Returns False at the end of the file."""
        unread = self._text[self._position :]
        more = self._file.read(max(CHUNK, len(unread)))
        self._text = unread + more
        self._position = 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position
