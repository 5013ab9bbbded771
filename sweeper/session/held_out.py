"""Scores a study's winner, and its untuned model, on the test set. Nothing is ever chosen by the result."""

import math
from pathlib import Path

from filelock import FileLock

from sweeper.data.prepared import Prepared
from sweeper.driver.kinds import Setup
from sweeper.driver.tools import run_tool
from sweeper.protocol.examples import Examples
from sweeper.protocol.messages import Evaluation
from sweeper.results import pairing
from sweeper.results.held_out import objective_on_test
from sweeper.spec.settings import Spec
from sweeper.store.records import HeldOutScores, StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore
from sweeper.wording import Say


def score_on_test(store: StudyStore, setup: Setup, trial: TrialRecord, weights: Path, say: Say) -> HeldOutScores | None:
    """Returns the scores of a trial's weights. Those that are stored and still hold are not computed again."""
    number = trial.number
    prepared = Prepared(setup.variants[trial.variant].data_path)
    with FileLock(_study_of(store).folder.lock):  # every driver of a study ends here
        study = _study_of(store)
        stored = study.test
        scores = None
        if test := prepared.summary().get("test"):
            asked = number, str(weights.relative_to(study.folder.path)), test["digest"], study.scored_with
            if stored and (stored.trial, stored.weights, stored.digest, stored.scored_with) == asked:
                return stored
            _save(store, None)  # they may be of another test set, and the new ones may never come
            say(f"Scoring trial {number} and the untuned model on {test['examples']:,} test examples.")
            scores = HeldOutScores(*asked, *_measure(setup, trial.variant, prepared, weights))
        if scores or stored:
            _save(store, scores)
    return scores


def _study_of(store: StudyStore) -> StudyRecord:
    with store.read() as reader:
        return reader.study


def _save(store: StudyStore, scores: HeldOutScores | None) -> None:
    with store.change() as change:
        change.study.test = scores
        change.save_study()


def _measure(
    setup: Setup, variant: str, prepared: Prepared, weights: Path
) -> tuple[int, dict[str, float | None], dict[str, float | None], list[float] | None]:
    """The count of examples, the winner's scores, the untuned model's, and an interval for the gain."""
    tuned = run_tool(setup, variant, {"weights": str(weights), "split": "test"})
    untuned = run_tool(setup, variant, {"weights": None, "split": "test"})
    objective = objective_on_test(setup.spec)
    groups = _groups(setup.spec, prepared, objective.metric)
    found = [Examples.of(each.example_losses, each.details) for each in (untuned, tuned)]
    targets = prepared.split("test").targets.tolist()
    scores = _finite(tuned)
    baseline = _finite(untuned)
    is_finite = None not in (*scores.values(), *baseline.values())
    interval = None
    if is_finite and (comparison := pairing.paired(objective, setup.spec, found, [targets, targets], groups)):
        interval = pairing.in_its_unit(comparison.gain_interval, objective.metric, baseline[objective.metric])
    return len(groups), scores, baseline, interval


def _groups(spec: Spec, prepared: Prepared, metric: str) -> list[int]:
    """For each example that the metric is measured on, a number that it shares with those of the same prompt."""
    if metric in spec.measures_of("answers"):
        return [question.group for question in prepared.questions("test", spec.most_answers)]
    return list(prepared.split("test").keys().tolist())


def _finite(evaluation: Evaluation) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()}
