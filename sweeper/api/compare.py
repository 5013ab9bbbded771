"""`compare`: several studies' winners, each against the first."""

from contextlib import ExitStack
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.results.pairing import StoredModel, resampled
from sweeper.spec.loading import SpecSource
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.store.records import TrialRecord, VariantRecord
from sweeper.store.studies import StudyReader
from sweeper.store.views import data_names, model_names, scores_of

Winner = tuple[StudyReader, TrialRecord]


def compare(*names: SpecSource | Study, storage: str | None = None) -> list[dict[str, Any]]:
    """A later study's `against_first` has a `metric`, its `gain` and a paired `interval`, if they share an eval set."""
    if len(names) < 2:
        raise InputError("Name two studies or more. sweeper studies lists them.")
    studies = [open_study(name, storage) for name in names]
    numbers = [study.best().number for study in studies]
    with ExitStack() as stack:
        readers = [stack.enter_context(study.store.read()) for study in studies]
        trials = [reader.trial(number) for reader, number in zip(readers, numbers, strict=True)]
        first, *others = zip(readers, trials, strict=True)
        return [_column(first, None), *(_column(other, _paired(first, other)) for other in others)]


def _column(winner: Winner, against_first: dict[str, Any] | None) -> dict[str, Any]:
    reader, trial = winner
    variant = reader.study.variant(trial.variant)
    return {
        "study": reader.study.name,
        "model": next(iter(model_names([variant])), "-"),
        "data": data_names([variant]),
        "trial": trial.number,
        "params": trial.params,
        "metric": reader.study.spec.sweep.metric,
        "scores": scores_of(trial),
        "against_first": against_first,
        "warnings": [warning.text for warning in variant.data_warnings],
    }


def _paired(first: Winner, other: Winner) -> dict[str, Any] | None:
    """By the first metric that means the same in both: an objective of either, or else a loss."""
    specs, scores = (
        [reader.study.spec for reader, _ in (first, other)],
        [scores_of(trial) for _, trial in (first, other)],
    )
    if not all(spec.kind.knows_training for spec in specs):
        return None
    losses = [Objective(name, "minimize") for name in ("eval_loss", "bits_per_byte")]
    for objective in (*(spec.objective for spec in specs if spec.sweep.metric != "perplexity"), *losses):
        name = objective.metric
        if (
            all(own.get(name) is not None for own in scores)
            and (basis := _basis(first, name))
            and basis == _basis(other, name)
        ):
            found = resampled(objective, specs[0], [StoredModel.of(*first), StoredModel.of(*other)])
            gain = objective.cost(scores[0][name] - scores[1][name])
            return {"metric": name, "gain": gain, "interval": list(found.gain_interval) if found else None}
    return None


def _basis(winner: Winner, metric: str) -> Any:
    """All that the metric's scale depends on. None if that is no longer known."""
    reader, trial = winner
    study = reader.study
    measure = study.spec.measures.get(metric)
    if measure and measure.needs == "data":
        return study.scored_with.get(metric)
    if measure and measure.needs == "answers":
        asked = reader.questions(trial.variant)[: len(reader.untuned(trial.variant).rows(metric) or ())]
        return study.scored_with.get(metric), [question.reference.strip() for question in asked]
    by_tokens = metric in LOSS_METRICS and not study.spec.train.task.has_head
    return _eval_set(study.variant(trial.variant), by_tokens)


def _eval_set(variant: VariantRecord, by_tokens: bool) -> Any:
    study = variant.study
    if not (variant.data and (prepared := Prepared(study.folder.data / variant.data)).is_whole()):
        return None
    split, task = prepared.split("eval"), study.spec.train.task
    asked = sorted(prepared.questions("eval", len(split)), key=lambda question: question.row)
    if by_tokens or "text" in prepared.read_summary().format:
        return [(split[row].ids[split[row].mask].tobytes()) for row in range(len(split))]
    # A pair's gain is measured from its own untuned model.
    untuned = (variant.model_commit, prepared.read_summary().adapter) if task.needs_reference else None
    texts = [question.prompt if task.rows == "labels" else question.reference.strip() for question in asked]
    return texts, task.has_head, untuned
