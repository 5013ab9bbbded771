"""What a model is asked, and what one evaluation found for each example. Both are sent and stored as they are here."""

import math
from dataclasses import dataclass, field
from typing import Any

from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class Question(Keyed, keys="row group prompt reference columns"):
    row: int  # of the split
    group: int  # the same for equal prompts
    prompt: str  # as training rendered it
    reference: str
    columns: dict[str, Any] = field(default_factory=dict)  # of the row in the user's file


@dataclass(frozen=True)
class Examples(Keyed, keys="losses answers cut scores counts groups labels"):
    losses: list[float] = field(default_factory=list)  # each eval example's summed negative log-likelihood
    answers: list[str] = field(default_factory=list)  # to the first so many questions
    cut: list[int] = field(default_factory=list)  # those answers that reached `max_new_tokens`
    scores: dict[str, list[float]] = field(default_factory=dict)  # each answer's, or each eval example's, by metric
    counts: dict[str, list[list[float]]] = field(default_factory=dict)  # to be summed, where a metric is no mean
    # The untuned model's alone: the groups of each other set's examples, and a classifier's labels.
    groups: dict[str, list[int]] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, losses: list[float] | None, details: dict[str, Any] | None) -> "Examples":
        return cls.from_json({"losses": losses or [], **(details or {})})

    def rows(self, metric: str) -> list[Any] | None:
        """Returns what the metric is computed from."""
        return self.counts.get(metric) or self.scores.get(metric)

    def is_often_cut(self) -> bool:
        return len(self.cut) > len(self.answers) / 10

    def details(self) -> dict[str, Any]:
        """Returns all but the losses, which have a field of their own in a message."""
        return {key: value for key, value in self.to_json().items() if value and key != "losses"}


@dataclass(frozen=True)
class Scored:
    """Holds a model's results on one set of examples."""

    scores: dict[str, Any]
    examples: Examples

    def finite_scores(self) -> dict[str, float | None]:
        """Returns the scores as JSON can hold them."""
        return {name: score if math.isfinite(score) else None for name, score in self.scores.items()}
