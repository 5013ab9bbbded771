"""`compare`: several studies' winners, each against the first."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.results.pairing import StoredModel, resampled
from sweeper.spec.loading import SpecSource
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord, VariantRecord
from sweeper.store.studies import StudyReader
from sweeper.store.views import data_names, model_names, scores_of


@dataclass(frozen=True)
class _Winner:
    """A study's winner, with the reader of that study."""

    reader: StudyReader
    trial: TrialRecord

    @property
    def spec(self) -> Spec:
        return self.reader.study.spec

    @property
    def variant(self) -> VariantRecord:
        return self.reader.study.variant(self.trial.variant)

    @property
    def scores(self) -> dict[str, Any]:
        return scores_of(self.trial)


def compare(*names: SpecSource | Study, storage: str | None = None) -> list[dict[str, Any]]:
    """Returns each study's winner, with its hyperparameters and its scores.

    A later study's `against_first` has a `metric`, its `gain` and a paired `interval`, if the two share an eval set.
    """
    if len(names) < 2:
        raise InputError("Name two studies or more. sweeper studies lists them.")
    studies = [open_study(name, storage) for name in names]
    numbers = [study.best().number for study in studies]
    with ExitStack() as stack:
        winners = []
        for study, number in zip(studies, numbers, strict=True):
            reader = stack.enter_context(study.store.read())
            winners.append(_Winner(reader, reader.trial(number)))
        first, *others = winners
        columns = [_column(first, against_first=None)]
        for other in others:
            columns.append(_column(other, against_first=_paired_gain(first, other)))
        return columns


def _column(winner: _Winner, against_first: dict[str, Any] | None) -> dict[str, Any]:
    variant = winner.variant
    return {
        "study": winner.reader.study.name,
        "model": next(iter(model_names([variant])), "-"),
        "data": data_names([variant]),
        "trial": winner.trial.number,
        "params": winner.trial.params,
        "metric": winner.spec.sweep.metric,
        "scores": winner.scores,
        "against_first": against_first,
        "warnings": [warning.text for warning in variant.data_warnings],
    }


def _paired_gain(first: _Winner, other: _Winner) -> dict[str, Any] | None:
    """Returns the other's gain over the first, or None if no metric means the same in both."""
    objective = _shared_objective(first, other)
    if objective is None:
        return None
    metric = objective.metric
    models = [StoredModel.of(winner.reader, winner.trial) for winner in (first, other)]
    comparison = resampled(objective, first.spec, models)
    return {
        "metric": metric,
        "gain": objective.cost(first.scores[metric] - other.scores[metric]),
        "interval": list(comparison.gain_interval) if comparison else None,
    }


def _shared_objective(first: _Winner, other: _Winner) -> Objective | None:
    """Returns the first metric that means the same in both: an objective of either, or else a loss."""
    if not (first.spec.kind.knows_training and other.spec.kind.knows_training):
        return None
    candidates = [spec.objective for spec in (first.spec, other.spec) if spec.sweep.metric != "perplexity"]
    candidates += [Objective("eval_loss", "minimize"), Objective("bits_per_byte", "minimize")]
    for objective in candidates:
        if _means_the_same(objective.metric, first, other):
            return objective
    return None


def _means_the_same(metric: str, first: _Winner, other: _Winner) -> bool:
    if first.scores.get(metric) is None or other.scores.get(metric) is None:
        return False
    basis = _basis(first, metric)
    return bool(basis) and basis == _basis(other, metric)


def _basis(winner: _Winner, metric: str) -> object:
    """Returns all that the metric's scale depends on, or None if that is no longer known."""
    reader = winner.reader
    measure = winner.spec.measures.get(metric)
    fingerprint = reader.study.scored_with.get(metric)
    if measure and measure.needs == "data":
        return fingerprint
    if measure and measure.needs == "answers":
        scored = reader.untuned(winner.trial.variant).rows(metric) or ()
        questions = reader.questions(winner.trial.variant)[: len(scored)]
        return fingerprint, [
            (question.reference.strip() or question.given, question.other_references) for question in questions
        ]
    by_tokens = metric in LOSS_METRICS and not winner.spec.train.task.has_head
    return _eval_set(winner.variant, by_tokens)


def _eval_set(variant: VariantRecord, by_tokens: bool) -> object:
    """Returns what identifies a variant's eval set: its target tokens, or else its texts. None if it was removed."""
    if not variant.data:
        return None
    prepared = Prepared(variant.study.folder.data / variant.data)
    if not prepared.is_whole():
        return None
    if by_tokens or "text" in prepared.read_summary().format:
        split = prepared.split("eval")
        examples = (split[row] for row in range(len(split)))
        return [example.ids[example.mask].tobytes() for example in examples]
    return _eval_texts(variant, prepared)


def _eval_texts(variant: VariantRecord, prepared: Prepared) -> object:
    """Returns what identifies an eval set whatever the tokenizer."""
    task = variant.study.spec.train.task
    count = len(prepared.split("eval"))
    questions = sorted(prepared.questions("eval", count), key=lambda question: question.row)
    if task.rows == "labels":
        texts = [question.prompt for question in questions]
    else:
        texts = [question.reference.strip() for question in questions]
    untuned = None
    if task.needs_reference:  # A pair's gain is measured from its own untuned model.
        untuned = (variant.model_commit, prepared.read_summary().adapter)
    return texts, task.has_head, task.problem_type, untuned
