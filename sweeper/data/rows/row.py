"""Defines a row as every reader hands it over, and the limits that the readers share."""

import datetime
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from sweeper.errors import InputError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 32

# Whether these column names make a format. Tables use it to find their header.
Recognises = Callable[[Sequence[str]], bool]
# Takes a sentence about a whole file that its user should see.
Warn = Callable[[str], None]

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents", "data", "dialog", "turns", "chat")
SPEAKER_KEYS = ("role", "from", "speaker")
_SWITCHES = {
    "true": True, "yes": True, "1": True, "1.0": True,
    "false": False, "no": False, "0": False, "0.0": False,
}  # fmt: skip


class JsonNumber(str):
    """Keeps a JSON number as it was typed: 1.50 is not 1.5."""

    def __repr__(self) -> str:
        return str(self)  # so a list of numbers prints without quotation marks


class Missing(str):
    """Marks blank text that stands for no value, such as a table's empty cell, unlike a "" that was written."""


class Uncomputed(str):
    """Holds the address of a spreadsheet cell whose formula has no stored value."""


@dataclass(frozen=True)
class Row:
    place: str  # such as train.jsonl:12
    fields: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


class TooLarge(InputError):
    """A row is longer than `MAX_ROW_CHARACTERS`."""


def too_large(place: str) -> TooLarge:
    return TooLarge(f"{place}: this row is longer than {MAX_ROW_CHARACTERS:,} characters, or is never closed.")


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Returns a column's name as it is looked up: `Input Text `, `input-text` and `input_text` are one column."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def as_text(value: Any) -> str | None:
    """Returns a scalar as text, and None for a list, a mapping or raw bytes."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    return None


def as_switch(value: Any) -> bool | None:
    """Returns a cell as true or false, or None if it says neither."""
    text = as_text(value) or ""
    return _SWITCHES.get(text.strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_missing(value: Any) -> bool:
    return value is None or isinstance(value, Missing)


def check_nesting(value: Any, place: str, depth: int = 0) -> None:
    """Refuses a list or mapping that is nested so deeply that walking it would overflow the stack."""
    if depth > MAX_NESTING:
        raise InputError(f"{place}: this row is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, dict):
        value = value.values()
    for item in value:
        if isinstance(item, dict | list):
            check_nesting(item, place, depth + 1)
