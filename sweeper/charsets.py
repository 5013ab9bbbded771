"""Finds the encoding of a file's bytes, for data and specs alike."""

from collections.abc import Iterable
from typing import IO

import chardet

_BLOCK_BYTES = 1 << 16


def detect(file: IO[bytes]) -> str:
    """Returns the name of a codec. A byte order mark stays in UTF-8 text, for the reader to remove."""
    guess = chardet.detect(
        _sample(file),
        max_bytes=4 * _BLOCK_BYTES,
        encoding_era=chardet.EncodingEra.MODERN_WEB,  # on a short file, mainframe code pages would win by chance
        prefer_superset=True,
        compat_names=False,
    )
    encoding = guess["encoding"] or "utf-8"  # chardet answers None to many control characters
    return encoding.removesuffix("-sig")


def _sample(file: IO[bytes]) -> bytes:
    """Returns bytes from where the file's ASCII ends, however late, since ASCII says nothing about the encoding.

    The sample of a file that is all ASCII is empty.
    """
    while block := file.read(_BLOCK_BYTES):
        if not block.isascii() or b"\0" in block[:2]:  # in UTF-16, each ASCII letter comes with a NUL
            return block + file.read(3 * _BLOCK_BYTES)
    return b""


def notice(name: object, encoding: str, lines: Iterable[str]) -> str:
    """Returns what to tell about a file that is not UTF-8, with a line by which the user can judge the guess."""
    sample = ""
    for line in lines:
        if not line.isascii():
            first = next(index for index, character in enumerate(line) if not character.isascii())
            sample = line[max(0, first - 40) :]
            break
        if not sample:
            sample = line.strip()
    return f"{name} was read as {encoding}, such as: {sample[:100].strip()}"
