"""Shows where a classifier fails on the eval set: each class's scores, and what is taken for what."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sweeper.protocol.examples import labels_and_predictions
from sweeper.protocol.keys import Keyed
from sweeper.spec.objectives import MULTILABEL
from sweeper.store.answers import examples_of
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader

_MOST_CONFUSIONS = 10
_MOST_NAMED = 10  # labels in a sentence


@dataclass(frozen=True, kw_only=True)
class ClassScores(Keyed, keys="label count predicted precision recall f1"):
    """As in scikit-learn, a share of nothing is 0."""

    label: str
    count: int  # of the examples that have this label
    predicted: int  # of those that were given it
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Confusion(Keyed, keys="label prediction count"):
    label: str
    prediction: str
    count: int


@dataclass(frozen=True)
class ClassReport:
    classes: list[ClassScores]  # in the model's order
    # By the numbers of a label and a prediction. Under `multilabel`, a label that was missed and one given wrongly.
    matrix: Counter[tuple[int, int]]
    is_multilabel: bool

    def worst_first(self) -> list[ClassScores]:
        """Returns the classes by their F1, with those last that cannot be judged."""
        return sorted(self.classes, key=lambda scores: (not scores.count, scores.f1, -scores.count))

    def never_predicted(self) -> list[str]:
        return [scores.label for scores in self.classes if not scores.predicted]

    def confusions(self) -> list[Confusion]:
        """Returns the commonest mistakes."""
        mistakes = [
            Confusion(self.classes[label].label, self.classes[prediction].label, count)
            for (label, prediction), count in self.matrix.most_common()
            if label != prediction
        ]
        return mistakes[:_MOST_CONFUSIONS]

    def most_confused(self, most: int) -> list[int]:
        """Returns the numbers of the classes for a confusion matrix. Of too many, those in the most mistakes."""
        mistakes: Counter[int] = Counter()
        for (label, prediction), count in self.matrix.items():
            if label != prediction:
                mistakes[label] += count
                mistakes[prediction] += count
        worst = sorted(range(len(self.classes)), key=lambda number: -mistakes[number])
        return sorted(worst[:most])

    def to_json(self) -> dict[str, Any]:
        return {
            "classes": [scores.to_json() for scores in self.classes],
            "confusions": [confusion.to_json() for confusion in self.confusions()],
            "never_predicted": self.never_predicted(),
        }


def report_of(reader: StudyReader, trial: TrialRecord) -> ClassReport | None:
    """Returns it for the evaluation that gave the trial its score, if the trial is a classifier."""
    task = reader.study.spec.train.task
    if task.rows != "labels":
        return None
    names = reader.untuned(trial.variant).labels
    rows = examples_of(reader, trial).counts.get("macro_f1")
    if not (names and rows):
        return None
    counts: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    matrix: Counter[tuple[int, int]] = Counter()
    for labels, predictions in map(labels_and_predictions, rows):
        counts.update(labels)
        predicted.update(predictions)
        right = set(labels) & set(predictions)
        matrix.update((number, number) for number in right)
        matrix.update(itertools.product(set(labels) - right, set(predictions) - right))
    classes = [
        _scores(name, count=counts[number], predicted=predicted[number], right=matrix[number, number])
        for number, name in enumerate(names)
    ]
    return ClassReport(classes, matrix, is_multilabel=task is MULTILABEL)


def _scores(label: str, *, count: int, predicted: int, right: int) -> ClassScores:
    return ClassScores(
        label=label,
        count=count,
        predicted=predicted,
        precision=right / max(predicted, 1),
        recall=right / max(count, 1),
        f1=2 * right / max(count + predicted, 1),
    )


def warnings(report: ClassReport | None, is_weighted: bool) -> list[str]:
    """Names the labels that the winner never predicts. `is_weighted` says whether it had class weights."""
    if report is None:
        return []
    unused = [scores for scores in report.classes if not scores.predicted]
    missed = [scores.label for scores in unused if scores.count]
    unjudged = [scores.label for scores in unused if not scores.count]
    lines = []
    if missed:
        fix = "Train for longer, or add rows for them."
        if not is_weighted:
            fix = "Train for longer, or search class_weights: [none, balanced]."
        share = f"{len(missed):,} of the {len(report.classes):,} labels"
        lines.append(f"The winner never predicts {share}: {_listed(missed)}. {fix}")
    if unjudged:
        lines.append(f"These labels are never predicted, but no eval example has them either: {_listed(unjudged)}.")
    return lines


def _listed(labels: list[str]) -> str:
    text = ", ".join(map(repr, labels[:_MOST_NAMED]))
    if len(labels) > _MOST_NAMED:
        text += f" and {len(labels) - _MOST_NAMED:,} more"
    return text
