"""`confirm`: retrains the finalists on new seeds, chooses, and only then looks at the test set."""

import dataclasses
import functools
import sys

from sweeper.api.study import Snapshot, Study, open_study
from sweeper.driver import disk
from sweeper.driver.kinds import Setup
from sweeper.errors import InputError, RunError
from sweeper.results import confirmation
from sweeper.session import control
from sweeper.session.child_studies import open_child, run_child
from sweeper.session.held_out import score_on_test
from sweeper.session.stored_spec import stored_spec, workdir_of
from sweeper.session.studies import open_for_run
from sweeper.spec.loading import Overrides, SpecSource
from sweeper.spec.settings import Spec
from sweeper.store.records import Confirmation, StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore
from sweeper.store.views import contenders, past_limit
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb.link import WandbLink, is_disabled
from sweeper.wording import Say

_COUNTED = ("complete", "diverged")  # any other ending says nothing about the recipe, and is run again

_Runs = dict[int, list[TrialRecord]]  # the runs on new seeds, by their finalist's number


def confirm(
    name: SpecSource | Study,
    *,
    top: int = 3,
    seeds: int = 3,
    overrides: Overrides = (),
    storage: str | None = None,
    quiet: bool = False,
) -> Study:
    """Retrains the `top` trials on new seeds, and stores which of them wins.

    Runs that were already made are kept, so the same call continues, and more `seeds` cost only the new ones.
    """
    if top < 1 or seeds < 2:
        raise InputError("confirm needs at least one trial (--top) and two seeds (--seeds).")
    study = open_study(name, storage, overrides=overrides)
    study.best()  # It raises if no trial is complete.
    record = study.record()
    spec, same_data = stored_spec(record, name, overrides)
    with Screen(None if quiet else sys.stdout, noun="Run") as screen:
        _, setup = open_for_run(
            spec,
            workdir_of(record, name),
            study.store.database,
            trials=None,
            say=screen.say,
            trust_data=same_data,
            remembered=functools.partial(_spec_to_store, study),
            searches=False,
        )
        snapshot = study.snapshot()
        finalists = _finalists(snapshot, top)
        untuned = {trial.variant: snapshot.study.variant(trial.variant).baseline for trial in finalists}
        child, child_setup = open_child(
            study.store.database, dataclasses.replace(setup, untuned=untuned), purpose="confirm", parent=record.uid
        )
        wanted = _wanted_runs(spec, finalists, seeds)
        _add_missing_runs(child, wanted)
        screen.say(f"Retraining {confirmation.trials_text([trial.number for trial in finalists])} on {seeds} seeds.")
        runs = _retrain(child, child_setup, wanted, screen)

        result = confirmation.conclude(spec, runs)
        within_limits = _within_limits(snapshot.study, runs, screen.say)
        if spec.kind.keeps_weights:
            kept = _keep_weights(study, child.name, within_limits)
            result = dataclasses.replace(result, keeps_weights=True, weights=kept[result.choice])
        result = _with_test_scores(result, study, setup, snapshot.trials[result.choice], screen.say)
        _store(study, result, screen.say)
    return study


def _spec_to_store(study: Study, spec: Spec) -> Spec:
    """Returns the study's own spec with this one's test set and metrics. The rest is for these runs alone."""
    lasting = {}
    if spec.data:
        lasting = {"data.test": spec.data.test, "metrics": spec.metrics}
    return study.as_stored().spec.with_settings(lasting)


def _finalists(snapshot: Snapshot, top: int) -> list[TrialRecord]:
    """Returns the best trials whose variants can still be trained."""
    ranked = contenders(snapshot.study, snapshot.trials)
    return [trial for trial in ranked if trial.variant not in snapshot.study.faults][:top]


def _wanted_runs(spec: Spec, finalists: list[TrialRecord], seeds: int) -> list[tuple[TrialRecord, int]]:
    """Returns a finalist and a seed for each run, in the order in which they run."""
    wanted = []
    for repeat in range(seeds):
        for trial in finalists:
            wanted.append((trial, confirmation.seed_for(spec, trial.number, repeat)))
    return wanted


def _add_missing_runs(child: StudyStore, wanted: list[tuple[TrialRecord, int]]) -> None:
    with child.change() as change:
        present = {(run.stands_for, run.seed) for run in change.trials() if run.is_open or run.state in _COUNTED}
        for trial, seed in wanted:
            if (trial.number, seed) not in present:
                change.add(trial.params, stands_for=trial.number, seed=seed, variant=trial.variant)


def _retrain(child: StudyStore, setup: Setup, wanted: list[tuple[TrialRecord, int]], screen: Screen) -> _Runs:
    """Drives the child study to its end, and returns the finalists' runs that count."""
    with control.serving(child.database):
        runs = run_child(child, setup, screen)
    counted = [run for run in runs if run.state in _COUNTED]
    finished = {(run.stands_for, run.seed) for run in counted}
    missing = {(trial.number, seed) for trial, seed in wanted} - finished
    if missing:
        raise RunError(f"{len(missing)} runs did not finish. Run the same command again to repeat them.")
    return {trial.number: [run for run in counted if run.stands_for == trial.number] for trial, _ in wanted}


def _within_limits(study: StudyRecord, runs: _Runs, say: Say) -> _Runs:
    """Returns the runs whose weights may stand in for their finalist's, and tells of the others."""
    within: _Runs = {}
    for number, finalist_runs in runs.items():
        within[number] = []
        reasons = []
        for run in finalist_runs:
            if reason := past_limit(study, run):
                reasons.append(reason)
            else:
                within[number].append(run)
        if reasons:
            share = f"{len(reasons)} of {len(finalist_runs)}"
            say(f"On {share} new seeds, trial {number} was past a limit. On one, {reasons[0]}.")
    return within


def _keep_weights(study: Study, child_name: str, runs: _Runs) -> dict[int, str | None]:
    """Keeps one set of weights for each finalist: its own, or where those are gone, its first new seed's.

    Returns their paths within the study's folder, by the finalist's number.
    """
    folder = study.record().folder
    kept: dict[int, str | None] = {}
    for number, finalist_runs in runs.items():
        paths = [folder.trial(number).weights]
        paths += [folder.child(child_name).trial(run.number).weights for run in finalist_runs]
        existing = [path for path in paths if path.exists()]
        kept[number] = str(existing[0].relative_to(folder.path)) if existing else None
        disk.remove(existing[1:])
    return kept


def _with_test_scores(result: Confirmation, study: Study, setup: Setup, choice: TrialRecord, say: Say) -> Confirmation:
    """Adds the choice's scores on the test set, if it has weights and there is such a set."""
    if not result.weights:
        return result
    weights = study.record().folder.path / result.weights
    scores = score_on_test(study.store, setup, choice, weights, say)
    if scores is None:
        return result
    return dataclasses.replace(result, test=scores.metrics)


def _store(study: Study, result: Confirmation, say: Say) -> None:
    with study.store.change() as change:
        change.study.confirmation = result
        change.save_study()
    if not is_disabled(change.study):
        WandbLink(study.store.database, change.study, say).close(patience=25)
