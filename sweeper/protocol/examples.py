"""What a model is asked, and what one evaluation found for each example. Both are sent and stored as they are here."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class Question(Keyed, keys="row group prompt reference columns place given other_references"):
    row: int  # of the split
    group: int  # the same for equal prompts
    prompt: str  # as training rendered it
    reference: str
    columns: dict[str, Any] = field(default_factory=dict)  # of the row in the user's file
    # Only a question of `grpo` has these two.
    place: str | None = None  # such as train.jsonl:12
    given: str | list[dict[str, Any]] | None = None  # the prompt as a reward function gets it: text, or messages
    other_references: list[str] | None = None  # of a row that has several right answers

    @property
    def references(self) -> list[str]:
        """Returns every right answer. The first is the one that training has."""
        return [self.reference, *(self.other_references or ())]

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if value is not None}


class Completion(TypedDict):
    """An answer as a reward function gets it."""

    ids: list[int]  # with the token that stopped it
    given: str | list[dict[str, Any]]  # text, or one message, as its prompt is


@dataclass(frozen=True)
class Examples(Keyed, keys="losses answers cut completions scores counts groups labels"):
    losses: list[float] = field(default_factory=list)  # each eval example's summed negative log-likelihood
    answers: list[str] = field(default_factory=list)  # to the first so many questions
    cut: list[int] = field(default_factory=list)  # those answers that reached `max_new_tokens`
    completions: list[Completion] = field(default_factory=list)  # under `grpo`, the same answers
    # Each answer's, or each eval example's, by metric. None is for an answer that a reward function passed over.
    scores: dict[str, list[Any]] = field(default_factory=dict)
    counts: dict[str, list[list[Any]]] = field(default_factory=dict)  # to be summed, where a metric is no mean
    # The untuned model's alone: the groups of each other set's examples, and a classifier's labels.
    groups: dict[str, list[int]] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, losses: list[float] | None, details: dict[str, Any] | None) -> "Examples":
        return cls.from_json({"losses": losses or [], **(details or {})})

    def rows(self, metric: str) -> list[Any] | None:
        """Returns what the metric is computed from."""
        return self.counts.get(metric) or self.scores.get(metric)

    def with_answers(self, answered: "Examples") -> "Examples":
        return replace(self, answers=answered.answers, cut=answered.cut, completions=answered.completions)

    def is_often_cut(self) -> bool:
        return len(self.cut) > len(self.answers) / 10

    def details(self) -> dict[str, Any]:
        """Returns all but the losses, which have a field of their own in a message."""
        return {key: value for key, value in self.to_json().items() if value and key != "losses"}


def labels_and_predictions(row: list[Any]) -> tuple[list[int], list[int]]:
    """Returns the classes in one example's counts of `macro_f1`: its own, and those that were predicted."""
    label, prediction = row[:2]
    if isinstance(label, list):
        return label, prediction
    return [int(label)], [int(prediction)]


@dataclass(frozen=True)
class Scored:
    """Holds a model's results on one set of examples."""

    scores: dict[str, Any]
    examples: Examples

    def finite_scores(self) -> dict[str, float | None]:
        """Returns the scores as JSON can hold them."""
        return {name: score if math.isfinite(score) else None for name, score in self.scores.items()}
