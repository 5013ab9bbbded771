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
    return [
        float(scorer.score(reference, completion)[kind].fmeasure)
        for completion, reference in zip(completions, references, strict=True)
    ]


rouge1 = functools.partial(_rouge, "rouge1")
rouge2 = functools.partial(_rouge, "rouge2")
rouge_l = functools.partial(_rouge, "rougeL")


def exact_match(completions: list[str], references: list[str]) -> list[float]:
    return [
        float(_normalized(completion) == _normalized(reference))
        for completion, reference in zip(completions, references, strict=True)
    ]


def _normalized(text: str) -> str | Decimal:
    """Returns the number that a text is, in any script's digits, or else the text without the space around it."""
    text = unicodedata.normalize("NFC", text.strip())
    in_ascii = "".join(str(unicodedata.decimal(character, character)) for character in text.translate(_SIGNS))
    if _NUMBER.fullmatch(in_ascii):
        return Decimal(in_ascii.replace(",", ""))
    return text


def token_f1(completions: list[str], references: list[str]) -> list[float]:
    """Returns the F1 of each answer's words. Where neither side has any words, the texts must be equal."""
    scores = []
    for completion, reference in zip(completions, references, strict=True):
        completion_words = Counter(words(completion))
        reference_words = Counter(words(reference))
        total = completion_words.total() + reference_words.total()
        if total:
            in_common = (completion_words & reference_words).total()
            scores.append(2 * in_common / total)
        else:
            scores.append(float(completion.strip() == reference.strip()))
    return scores


def json_valid(completions: list[str], references: list[str]) -> list[float]:
    return [float(_is_json(text)) for text in completions]


def _is_json(text: str) -> bool:
    try:  # Python alone would take NaN and Infinity, which `int` refuses
        json.loads(text, parse_constant=int, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
