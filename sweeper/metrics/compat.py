"""sacrebleu's private names, by which a corpus is scored from its sentences' counts. `tests/metrics` pins them."""

import itertools
from collections.abc import Sequence
from typing import Any


def sentence_counts(metric: Any, completions: list[str], references: list[list[str]]) -> list[list[float]]:
    """Returns a row of n-gram counts for each answer. `references` has a list for each answer."""
    if not completions:
        return []
    streams = list(itertools.zip_longest(*references))  # sacrebleu takes None where an answer has fewer
    return list(metric._extract_corpus_statistics(completions, streams))


def score_of_counts(metric: Any, summed: Sequence[float]) -> float:
    """Returns the corpus's score from the sum of those rows."""
    return float(metric._compute_score_from_stats(list(summed)).score)
