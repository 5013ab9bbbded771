"""Opens a file as bytes or text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from sweeper.data.rows import MAX_ROW_CHARACTERS, too_large
from sweeper.errors import InputError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_CHUNK = 1 << 20
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}:{number}")
            yield line.removeprefix("\ufeff")  # files joined with cat have a mark at each seam


def detect_encoding(path: Path) -> str:
    """Reads the whole file, so that the answer holds for its last line too."""
    with open_bytes(path) as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if encoding is None and b"\0" in head:
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if min(even, odd) * 4 > max(even, odd) or max(even, odd) * 50 < max(len(head), 100):
            raise InputError(f"{path}: not text, Parquet or xlsx: it holds a NUL byte. Save it as JSONL or CSV.")
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    bad_line = _first_bad_line(path, encoding or "utf-8")
    if bad_line is None:
        return encoding or "utf-8"
    if encoding is None and _first_bad_line(path, "cp1252") is None and _looks_western(path):
        return "cp1252"
    raise InputError(
        f"{path}:{bad_line}: not valid {(encoding or 'utf-8').removesuffix('-sig').upper()}. The file is damaged, "
        "mixes encodings, or uses one that cannot be told from its bytes. Save it as UTF-8."
    )


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _looks_western(path: Path) -> bool:
    """Almost any bytes decode as cp1252. Western text has lone accents; Cyrillic, Chinese and UTF-8 have runs."""
    high = in_runs = 0
    for chunk in _chunks(path):
        if _UTF8_LETTER.search(chunk):
            return False
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", chunk)]
        high += sum(runs)
        in_runs += sum(length for length in runs if length >= 4)
    return in_runs * 3 <= high
