"""`score`: metrics that came later, or have changed, from the stored answers."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.errors import InputError
from sweeper.session import metrics
from sweeper.session.rescoring import rescore
from sweeper.session.stored_spec import is_spec, stored_spec, workdir_of
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord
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
    """Needs no model. With `everything`, scores that seem up to date are computed again too."""
    study = open_study(name, storage, overrides=overrides)
    study.store.database.refuse_if_held()
    with study.store.read() as reader:
        record = reader.study
        first = next((variant for variant in record.variants if variant.baseline), record.variants[0])
        questions = reader.questions(first.key)
    if not record.spec.kind.knows_training:
        raise InputError("This study ran your own script, so sweeper has no answers to score.")
    if not questions or first.baseline is None:
        raise InputError(
            f"{study.name} has no stored answers. New trials store them unless sweep.generation.samples is 0."
        )
    spec, workdir = _with_given_metrics(record, name, overrides)
    if spec.measures.keys() <= spec.measures_of("outputs").keys():
        raise InputError(
            "There is nothing to score. Add a metric to the spec and name its file, or add --set metrics.chrf={}"
        )
    with Screen(None if quiet else sys.stdout) as screen:
        fingerprints = metrics.try_metrics(spec, workdir, screen.say, questions=questions, loss_sets={})
        done = rescore(study.store, spec, workdir, fingerprints, screen.say, everything=everything)
        for metric in spec.measures_of("data").keys() - first.loss_sets.keys():
            screen.say(f"{metric} is a loss, which takes a model. Only the trials that run from now on will have it.")
        with study.store.change() as change:
            change.study.settings["metrics"] = spec.model_dump(mode="json")["metrics"]
            change.study.workdir = str(workdir)
            change.save_study()
        if any(rescored.evaluations for rescored in done.values()) and not is_disabled(change.study):
            WandbLink(study.store.database, change.study, screen.say).close(patience=25)
    return {
        "metrics": {metric: rescored.to_json() for metric, rescored in done.items()},
        "baseline": study.status()["baseline"],
        "trials": [trial.to_dict() for trial in study.trials()],
    }


def _with_given_metrics(record: StudyRecord, name: SpecSource | Study, overrides: Overrides) -> tuple[Spec, Path]:
    """Only the metrics are taken from a spec file. A `loss` metric that has scores keeps its set."""
    stored, workdir = record.spec, workdir_of(record, name)
    if not isinstance(name, Study) and (isinstance(name, Mapping) or is_spec(name)):
        given, workdir = load_with_folder(name, overrides, inputs=False)
    else:
        given = stored_spec(record, None, overrides)[0]
    if given.objective != stored.objective:
        raise InputError(
            f"{record.name} chose its trials and their weights to {stored.objective.direction} {stored.sweep.metric}, "
            "which cannot change afterwards. Change it back: the other metrics are shown beside it."
        )
    measured = {each: stored.metrics[each] for each in stored.measures_of("data") if each in given.measures_of("data")}
    return stored.with_settings({"metrics": given.metrics | measured}), workdir
