"""Spells a label's name, and tells which spellings are one class."""

import functools
import re
import unicodedata

from sweeper.data.rows.examples import Label

_INVISIBLE = "\u200b\u2060\ufeff"


def name_of(label: str) -> str:
    """Returns a label in its usual spelling. A spreadsheet saves true as TRUE, and pandas may save 1 as 1.0."""
    label = unicodedata.normalize("NFC", label).strip().strip(_INVISIBLE).strip()
    if label.lower() in ("true", "false"):
        return label.lower()
    return re.sub(r"^(-?\d+)\.0*$", r"\1", label)


@functools.lru_cache(maxsize=16384)
def class_key(name: str) -> str:
    """Returns the same for each way in which Unicode spells a name, such as with a no-break space or in full width."""
    return unicodedata.normalize("NFKC", name)


def names_in(label: Label) -> tuple[str, ...]:
    """Returns the names of an example's classes. A number has none."""
    if isinstance(label, tuple):
        return label
    return (label,) if isinstance(label, str) else ()
