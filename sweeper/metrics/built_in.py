"""Scores answers by a built-in metric, in whichever process asks."""

import itertools
import pkgutil
import re
from typing import Any

from sweeper.metrics import several
from sweeper.spec.metrics import METRICS


def function_named(name: str) -> Any:
    """Imports a function that `METRICS` names as `module:name`. A study thus loads only the libraries that it uses."""
    return pkgutil.resolve_name(f"sweeper.metrics.{name}")


def extracted(pattern: str, text: str) -> str | None:
    """Returns the pattern's last match in the text, or that match's first group that took part."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    last = matches[-1]
    for group in last.groups():
        if group is not None:
            return group
    return last[0]


def rows_of(kind: str, extract: str | None, answers: list[str | None], references: list[list[str]]) -> list[Any]:
    """Returns each answer's best score over its references, or its counts against them all.

    None stands for no answer, which scores 0 whatever the reference is.
    """
    score_answers = function_named(str(METRICS[kind].per_example))
    if extract is not None:
        answers = _extracted_answers(extract, answers)
        references = [_extracted_references(extract, of_answer) for of_answer in references]
    texts = [answer or "" for answer in answers]
    if METRICS[kind].total:  # a metric of the whole corpus has its own rule for several references
        return list(score_answers(texts, references))
    counts = list(map(len, references))
    scores = score_answers(several.repeated(texts, counts), list(itertools.chain.from_iterable(references)))
    best = several.best_of_each(scores, counts, max)
    return [0.0 if answer is None else score for answer, score in zip(answers, best, strict=True)]


def _extracted_answers(pattern: str, answers: list[str | None]) -> list[str | None]:
    """Returns each answer's match. An answer without one counts as no answer."""
    return [None if answer is None else extracted(pattern, answer) for answer in answers]


def _extracted_references(pattern: str, references: list[str]) -> list[str]:
    """Returns each reference's match. A reference without one is taken whole."""
    parts = []
    for reference in references:
        part = extracted(pattern, reference)
        parts.append(reference if part is None else part)
    return parts
