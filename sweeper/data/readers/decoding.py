"""Opens a file as bytes or text, whatever its compression, encoding and line ends."""

import contextlib
import gzip
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from sweeper import charsets
from sweeper.data.rows.row import MAX_ROW_CHARACTERS, too_large
from sweeper.errors import InputError


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    if is_compressed:
        return cast(IO[bytes], gzip.open(path))
    return path.open("rb")


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors)


def lines(path: Path, encoding: str, errors: str = "strict") -> Iterator[str]:
    """Yields a file's lines with their ends. Refuses one that is too long, before all of it is in memory."""
    with open_text(path, encoding, errors) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_ROW_CHARACTERS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}:{number}")
            yield line.removeprefix("\ufeff")  # files joined with cat have a mark at each seam


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        return charsets.detect(file)


def undecodable(path: Path, encoding: str) -> InputError:
    """Returns the error for a file that is not valid in this encoding, with the first line that is not."""
    line = _first_undecodable_line(path, encoding)
    return InputError(
        f"{path}:{line}: not valid {encoding.upper()}. The file is damaged, mixes encodings, or is in another one. "
        "Save it as UTF-8, or set data.encoding."
    )


def _first_undecodable_line(path: Path, encoding: str) -> int:
    # UTF-16 and UTF-32 refuse a file without a byte order mark outright, even when told to replace what is invalid.
    with contextlib.suppress(UnicodeError):
        for number, text in enumerate(lines(path, encoding, "replace"), start=1):
            if "\ufffd" in text:
                return number
    return 1


def refuse_damaged_utf8(path: Path) -> None:
    """Refuses UTF-8 with a few stray bytes. It would pass for a code page, which would garble every accent in it."""
    first_lines = itertools.islice(lines(path, "utf-8", "replace"), 10_000)
    text = "".join(line[:1000] for line in first_lines)
    valid_accents = len(re.findall(r"[^\x00-\x7f\ufffd]", text))
    if valid_accents >= max(1, text.count("\ufffd")):
        raise undecodable(path, "utf-8")
