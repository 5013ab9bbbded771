"""A row as every reader hands it over, and the limits that they share."""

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


class Literal(str):
    """A JSON number, kept as it was typed: 1.50 is not 1.5."""

    def __repr__(self) -> str:
        return str(self)  # so a list of numbers prints without quotation marks


class Missing(str):
    """Blank text that stands for no value, such as a table's empty cell. It differs from a "" that was written."""


class Uncomputed(str):
    """The address of a spreadsheet cell whose formula has no stored value."""


@dataclass(frozen=True)
class Row:
    place: str  # such as train.jsonl:12
    fields: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


class TooLarge(InputError):
    pass


def too_large(place: str) -> TooLarge:
    return TooLarge(f"{place}: this row is longer than {MAX_ROW_CHARACTERS:,} characters, or is never closed.")


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Input Text `, `input-text` and `input_text` are one column."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def as_text(value: Any) -> str | None:
    """A scalar as text; None for a list, a mapping or raw bytes."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value) if isinstance(value, int | float | Decimal | datetime.date | datetime.time) else None


def as_switch(value: Any) -> bool | None:
    """None for what is neither true nor false."""
    words = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
    return words.get((as_text(value) or "").strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_missing(value: Any) -> bool:
    return value is None or isinstance(value, Missing)


def check_nesting(value: Any, place: str, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{place}: this row is nested more than {MAX_NESTING} levels deep.")
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            check_nesting(item, place, depth + 1)
