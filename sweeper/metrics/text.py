"""Scores of single answers, each from 0 to 1."""

import functools
import json
import re
import unicodedata
from collections import Counter
from decimal import Decimal
from types import SimpleNamespace

from sweeper.metrics.words import words

# With commas between thousands, or between lakhs as in India. What begins with 0, such as a postcode, is no number.
_WHOLE = r"\d{1,3}(,\d{3})+|\d{1,2}(,\d{2})+,\d{3}|\d+"
_NUMBER = re.compile(rf"[+-]?(?!0[\d,])(({_WHOLE})(\.\d*)?|\.\d+)([eE][+-]?\d{{1,3}})?")
_SIGNS = str.maketrans("\u2212\u066c\u066b", "-,.")  # the minus sign, and Arabic's two separators


def _rouge(kind: str, completions: list[str], references: list[str]) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=words))  # its own drops all letters but ASCII's
    return [float(scorer.score(*pair)[kind].fmeasure) for pair in zip(references, completions, strict=True)]


rouge1, rouge2, rouge_l = (functools.partial(_rouge, kind) for kind in ("rouge1", "rouge2", "rougeL"))


def exact_match(completions: list[str], references: list[str]) -> list[float]:
    return [float(_meaning(text) == _meaning(wanted)) for text, wanted in zip(completions, references, strict=True)]


def _meaning(text: str) -> str | Decimal:
    text = unicodedata.normalize("NFC", text.strip())
    plain = "".join(str(unicodedata.decimal(each, each)) for each in text.translate(_SIGNS))
    return Decimal(plain.replace(",", "")) if _NUMBER.fullmatch(plain) else text


def token_f1(completions: list[str], references: list[str]) -> list[float]:
    scores = []
    for text, wanted in zip(completions, references, strict=True):
        said, meant = Counter(words(text)), Counter(words(wanted))
        count = said.total() + meant.total()
        scores.append(2 * (said & meant).total() / count if count else float(text.strip() == wanted.strip()))
    return scores


def json_valid(completions: list[str], references: list[str]) -> list[float]:
    return [float(_is_json(text)) for text in completions]


def _is_json(text: str) -> bool:
    try:  # Python alone would take NaN and Infinity, which `int` refuses
        json.loads(text, parse_constant=int, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
