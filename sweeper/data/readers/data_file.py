"""Tells a reader about the file that it is given: its first bytes, its encoding and the start of its text."""

import functools
from dataclasses import dataclass
from pathlib import Path

from sweeper import charsets
from sweeper.data.readers import decoding
from sweeper.data.rows.row import Recognises, Warn
from sweeper.errors import InputError


@dataclass(frozen=True)
class DataFile:
    """Names one file, and says how it is to be read. Nothing is read of it until a property needs that."""

    path: Path
    recognises: Recognises | None  # None if a table has no header
    encoding_setting: str = "auto"
    warn: Warn = lambda line: None
    with_empty: bool = False  # whether to yield an `EmptyRow` wherever `datasets` has a row with nothing in it

    @property
    def suffix(self) -> str:
        """Returns the name's suffix in lower case, without any `.gz` after it."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @functools.cached_property
    def magic(self) -> bytes:
        """Returns the first four bytes, after any decompression."""
        with decoding.open_bytes(self.path) as file:
            return file.read(4)

    @functools.cached_property
    def encoding(self) -> str:
        """Returns the encoding that the spec names, or else detects it, and warns if that is not UTF-8."""
        if self.encoding_setting != "auto":
            return self.encoding_setting
        encoding = decoding.detect_encoding(self.path)
        if not encoding.startswith("utf"):
            decoding.refuse_damaged_utf8(self.path)
        if encoding != "utf-8":
            notice = charsets.notice(self.path, encoding, decoding.lines(self.path, encoding, "replace"))
            self.warn(f"{notice}\n  If that is garbled, set data.encoding.")
        return encoding

    @functools.cached_property
    def head(self) -> str:
        """Returns the start of the text. Refuses a file that is not text, or only stands in for the data."""
        with decoding.open_text(self.path, self.encoding, "replace") as file:
            head = file.read(4096).removeprefix("\ufeff")
        if "\0" in head:
            raise InputError(f"{self.path}: not text, Parquet or xlsx: it holds a NUL byte. Save it as JSONL or CSV.")
        if head.startswith("version https://git-lfs"):
            raise InputError(f"{self.path}: a Git LFS pointer, not the data. Run git lfs pull.")
        return head
