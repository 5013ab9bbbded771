"""Gathers the targets' metrics on generated text, so that each model is scored by all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import InputError, ScorerFailed
from sweeper.evaluating.rows import TargetRows
from sweeper.evaluating.targets import Target
from sweeper.metrics.scoring import Scoring
from sweeper.protocol.examples import Question
from sweeper.results.alternatives import direction_in
from sweeper.session.metrics import TRIED_ON
from sweeper.spec.settings import Measure


@dataclass(frozen=True)
class AnswerMetric:
    name: str
    measure: Measure  # with its direction, if that is known
    workdir: Path

    def rows(self, questions: Sequence[Question], answers: list[str]) -> list[object]:
        (rows,), _ = Scoring(questions, self.workdir).rows(self.name, self.measure, [answers])
        return rows


def gathered(targets: Sequence[Target]) -> tuple[list[AnswerMetric], list[str]]:
    """Returns the metrics, and a note on each name that two targets use for different ones. The first's holds."""
    metrics: dict[str, AnswerMetric] = {}
    notes = []
    for target in targets:
        for name, measure in target.spec.measures_of("answers").items():
            own = AnswerMetric(name, measure.with_value("direction", direction_in(target.spec, name)), target.workdir)
            if _definition(metrics.setdefault(name, own)) != _definition(own):
                notes.append(f"{target.name} has another definition of {name}. All are scored by the first one.")
    return list(metrics.values()), notes


def _definition(metric: AnswerMetric) -> object:
    return metric.measure.kind, metric.measure.extract, metric.measure.scorer_from(metric.workdir)


def try_scorers(metrics: Sequence[AnswerMetric], rows: TargetRows) -> None:
    """Calls each scorer on a few references, before any model is loaded. The file may lack a column that it reads."""
    questions = rows.questions[:TRIED_ON]
    for metric in metrics:
        try:
            metric.rows(questions, [question.reference for question in questions])
        except ScorerFailed as error:
            raise InputError(str(error)) from None
