"""Adds up what a step's sampled answers show, over all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Means:
    """Gathers one rank's values, by the name of the curve that shows their mean."""

    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, name: str, values: Iterable[float | None]) -> None:
        known = [float(value) for value in values if value is not None]
        self.sums[name] += sum(known)
        self.counts[name] += len(known)


def over_ranks(by_rank: Sequence[Means], names: list[str]) -> dict[str, float]:
    """Returns the mean for each of these names that has any value."""
    means = {}
    for name in names:
        if count := sum(rank.counts[name] for rank in by_rank):
            means[name] = sum(rank.sums[name] for rank in by_rank) / count
    return means
