"""Splits text into words, in any script. Where a script has no spaces, each letter counts as one."""

import unicodedata

import regex

_UNSPACED = r"[\u3040-\u30ff\p{Han}]|(?=\p{L})[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"
_WORD = regex.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+")  # Hindi's vowels are marks


def words(text: str) -> list[str]:
    """Returns the words in lower case, without punctuation. For ASCII text, they are rouge-score's own tokens."""
    return list(_WORD.findall(unicodedata.normalize("NFC", text).lower()))


def spaced(text: str) -> str:
    """Puts spaces around each letter of a script that has none."""
    return str(regex.sub(_UNSPACED, r" \g<0> ", text))


def has_han(text: str) -> bool:
    return bool(regex.search(r"\p{Han}", text))
