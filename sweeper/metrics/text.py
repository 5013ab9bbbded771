"""Scores of generated answers, each from 0 to 1."""

import functools
import unicodedata

import regex
from rouge_score.rouge_scorer import RougeScorer

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = regex.compile(rf"[{_CJK}]|(?:(?![{_CJK}])[\p{{L}}\p{{N}}]\p{{M}}*)+")  # Hindi's vowels are marks


class _Words:
    """rouge-score's own tokens for ASCII text. It drops every other letter, which would score Chinese as 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def _rouge(kind: str, completions: list[str], references: list[str]) -> list[float]:
    scorer = RougeScorer([kind], tokenizer=_Words())
    return [float(scorer.score(*pair)[kind].fmeasure) for pair in zip(references, completions, strict=True)]


rouge1, rouge2, rouge_l = (functools.partial(_rouge, kind) for kind in ("rouge1", "rouge2", "rougeL"))


def exact_match(completions: list[str], references: list[str]) -> list[float]:
    return [float(text.strip() == reference.strip()) for text, reference in zip(completions, references, strict=True)]
