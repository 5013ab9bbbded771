"""Gathers the targets' metrics on generated text, so that each model is scored by all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.evaluating.rows import TargetRows
from sweeper.evaluating.targets import Target
from sweeper.metrics.scoring import Scoring, with_rows
from sweeper.protocol.examples import Examples, Question
from sweeper.results.alternatives import direction_in
from sweeper.session.metrics import try_metric
from sweeper.spec.settings import Measure


@dataclass(frozen=True)
class AnswerMetric:
    name: str
    measure: Measure  # with its direction, if that is known
    workdir: Path


def gathered(targets: Sequence[Target]) -> tuple[list[AnswerMetric], list[str]]:
    """Returns the metrics, and a note on each name that two targets use for different ones. The first's holds."""
    metrics: dict[str, AnswerMetric] = {}
    notes = []
    for target in targets:
        for name, measure in target.spec.measures_of("answers").items():
            # A direction that is guessed from a scorer's name would change its scores from those of the study.
            direction = measure.direction if measure.function else direction_in(target.spec, name)
            own = AnswerMetric(name, measure.with_value("direction", direction), target.workdir)
            first = metrics.setdefault(name, own)
            if _definition(first.measure, first.workdir) != _definition(own.measure, own.workdir):
                notes.append(f"{target.name} has another definition of {name}. All are scored by the first one.")
    return list(metrics.values()), notes


def _definition(measure: Measure, workdir: Path) -> object:
    parts = {name: (_definition(part.measure, workdir), part.weight) for name, part in measure.parts.items()}
    return measure.kind, measure.extract, measure.function_from(workdir), parts


def try_scorers(metrics: Sequence[AnswerMetric], rows: TargetRows) -> None:
    """Calls each scorer on a few references, before any model is loaded. The file may lack a column that it reads."""
    for metric in metrics:
        if not metric.measure.parts:
            try_metric(Scoring(rows.questions, metric.workdir), metric.name, metric.measure)


def with_scores(examples: Examples, questions: Sequence[Question], metrics: Sequence[AnswerMetric]) -> Examples:
    scorings = {metric.workdir: Scoring(questions, metric.workdir) for metric in metrics}
    for metric in metrics:
        scoring = scorings[metric.workdir]
        (rows,), _ = scoring.rows(metric.name, metric.measure, [examples.answers], [examples.completions])
        examples = with_rows(examples, metric.name, metric.measure, rows)
    return examples
