"""Scores an answer that has several references against each in turn, and keeps the best."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def repeated(items: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    """Returns each item as many times as its answer has references."""
    return [item for item, count in zip(items, counts, strict=True) for _ in range(count)]


def best_of_each(scores: Iterable[Any], counts: Sequence[int], best: Callable[[Iterable[Any]], Any]) -> list[Any]:
    """Returns one score for each answer, from the scores of the `repeated` answers."""
    remaining = iter(scores)
    return [best(itertools.islice(remaining, count)) for count in counts]
