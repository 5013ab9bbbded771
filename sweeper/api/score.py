"""`score`: metrics that came later, or have changed, from the stored answers."""

import sys
from pathlib import Path
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.errors import InputError
from sweeper.protocol.examples import Question
from sweeper.session import metrics
from sweeper.session.rescoring import rescore
from sweeper.session.stored_spec import is_spec, stored_spec, workdir_of
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, VariantRecord
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb.link import WandbLink, is_disabled


def score(
    name: SpecSource | Study,
    *,
    everything: bool = False,
    overrides: Overrides = (),
    storage: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Computes the metrics that are new or have changed. It needs no model.

    With `everything`, scores that seem up to date are computed again too.
    """
    study = open_study(name, storage, overrides=overrides)
    study.store.database.refuse_if_held()
    variant, questions = _answered_questions(study)
    spec, workdir = _with_given_metrics(variant.study, name, overrides)
    if spec.measures.keys() <= spec.measures_of("outputs").keys():
        raise InputError(
            "There is nothing to score. Add a metric to the spec and name its file, or add --set metrics.chrf={}"
        )
    with Screen(None if quiet else sys.stdout) as screen:
        fingerprints = metrics.try_metrics(spec, workdir, screen.say, questions=questions, loss_sets={})
        rescored = rescore(study.store, spec, workdir, fingerprints, screen.say, everything=everything)
        for metric in spec.measures_of("data").keys() - variant.loss_sets.keys():
            screen.say(f"{metric} is a loss, which takes a model. Only the trials that run from now on will have it.")
        record = _store_metrics(study, spec, workdir)
        has_new_scores = any(counts.evaluations for counts in rescored.values())
        if has_new_scores and not is_disabled(record):
            WandbLink(study.store.database, record, screen.say).close(patience=25)
    return {
        "metrics": {metric: counts.to_json() for metric, counts in rescored.items()},
        "baseline": study.status()["baseline"],
        "trials": [trial.to_dict() for trial in study.trials()],
    }


def _answered_questions(study: Study) -> tuple[VariantRecord, list[Question]]:
    """Returns a variant that has stored answers, and the questions that they answer."""
    with study.store.read() as reader:
        variant = _first_evaluated(reader.study)
        questions = reader.questions(variant.key)
    if not variant.study.spec.kind.knows_training:
        raise InputError("This study ran your own script, so sweeper has no answers to score.")
    if not questions or variant.baseline is None:
        raise InputError(
            f"{study.name} has no stored answers. New trials store them unless sweep.generation.samples is 0."
        )
    return variant, questions


def _first_evaluated(record: StudyRecord) -> VariantRecord:
    """Returns the first variant whose untuned model has been scored, or simply the first if there is none."""
    for variant in record.variants:
        if variant.baseline:
            return variant
    return record.variants[0]


def _with_given_metrics(record: StudyRecord, name: SpecSource | Study, overrides: Overrides) -> tuple[Spec, Path]:
    """Returns the stored spec with the metrics of the given one, and the folder that their scorers are in.

    A `loss` metric that has scores keeps its set.
    """
    stored = record.spec
    if not isinstance(name, Study) and is_spec(name):
        given, workdir = load_with_folder(name, overrides, inputs=False)
    else:
        given, _ = stored_spec(record, None, overrides)
        workdir = workdir_of(record, name)
    if given.objective != stored.objective:
        raise InputError(
            f"{record.name} chose its trials and their weights to {stored.objective.direction} {stored.sweep.metric}, "
            "which cannot change afterwards. Change it back: the other metrics are shown beside it."
        )
    measures = dict(given.metrics)
    for metric in stored.measures_of("data"):
        if metric in given.measures_of("data"):
            measures[metric] = stored.metrics[metric]
    return stored.with_settings({"metrics": measures}), workdir


def _store_metrics(study: Study, spec: Spec, workdir: Path) -> StudyRecord:
    """Makes the spec's metrics the study's own, and returns its new record."""
    with study.store.change() as change:
        change.study.settings["metrics"] = spec.model_dump(mode="json")["metrics"]
        change.study.workdir = str(workdir)
        change.save_study()
    return change.study
