"""Opens a file as bytes or text, whatever its compression, encoding and line ends."""

import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from sweeper import charsets
from sweeper.data.rows.row import MAX_ROW_CHARACTERS, too_large
from sweeper.errors import InputError


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors)


def lines(path: Path, encoding: str, errors: str = "strict") -> Iterator[str]:
    with open_text(path, encoding, errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}:{number}")
            yield line.removeprefix("\ufeff")  # files joined with cat have a mark at each seam


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        return charsets.detect(file)


def undecodable(path: Path, encoding: str) -> InputError:
    numbered = enumerate(lines(path, encoding, "replace"), start=1)
    line = next((number for number, text in numbered if "\ufffd" in text), 1)
    return InputError(
        f"{path}:{line}: not valid {encoding.upper()}. The file is damaged, mixes encodings, or is in another one. "
        "Save it as UTF-8, or set data.encoding."
    )


def refuse_damaged_utf8(path: Path) -> None:
    """One stray byte makes a UTF-8 file pass for a code page, which would garble every accent in it."""
    text = "".join(line[:1000] for line, _ in zip(lines(path, "utf-8", "replace"), range(10_000), strict=False))
    if len(re.findall(r"[^\x00-\x7f\ufffd]", text)) >= max(1, text.count("\ufffd")):
        raise undecodable(path, "utf-8")
