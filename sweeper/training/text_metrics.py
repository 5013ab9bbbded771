"""Scores for one generated answer, each from 0 to 1."""

import functools
import unicodedata
from typing import Any

import regex

from sweeper.spec.settings import GENERATED_METRICS as TEXT_METRICS

__all__ = ["TEXT_METRICS", "score_text"]

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = regex.compile(rf"[{_CJK}]|(?:(?![{_CJK}])[\p{{L}}\p{{N}}]\p{{M}}*)+")  # Hindi's vowels are marks


class _Words:
    """rouge-score's own tokens for ASCII text. It drops every other letter, which would score Chinese as 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(unicodedata.normalize("NFC", text).lower())


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())


def score_text(answer: str, reference: str) -> list[float]:
    scores = {name: float(score.fmeasure) for name, score in _scorer().score(reference, answer).items()}
    scores["exact_match"] = float(answer.strip() == reference.strip())
    return [scores[name] for name in TEXT_METRICS]
