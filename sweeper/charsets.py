"""Which encoding a file's bytes are in, for data and specs alike."""

import codecs
from collections.abc import Iterable

import chardet

EXAMINED_BYTES = 1 << 20


def detect(raw: bytes) -> str:
    """A codec's name. chardet takes text with control characters for binary, which leaves UTF-8."""
    era = chardet.EncodingEra.MODERN_WEB  # on a short file, mainframe and DOS code pages would win by chance
    guesses = chardet.detect_all(
        raw, max_bytes=EXAMINED_BYTES, encoding_era=era, prefer_superset=True, ignore_threshold=True
    )
    # A lone £ is Ł elsewhere, and the scores are then a toss-up, which goes to the commonest code page.
    close = [guess["encoding"] for guess in guesses if guess["confidence"] >= 0.75 * guesses[0]["confidence"]]
    found = "cp1252" if "Windows-1252" in close else close[0]
    name = codecs.lookup(found or "utf-8").name
    return "utf-8" if name == "utf-8-sig" or (name == "cp1252" and raw.isascii()) else name


def notice(name: object, encoding: str, lines: Iterable[str]) -> str:
    """What to tell about a file that is not UTF-8: a line by which to judge the choice."""
    sample = ""
    for line in lines:
        if not line.isascii():
            first = next(index for index, character in enumerate(line) if not character.isascii())
            sample = line[max(0, first - 40) :]
            break
        sample = sample or line.strip()
    return f"{name} was read as {encoding}, such as: {sample[:100].strip()}"
