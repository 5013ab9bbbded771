"""`confirm`: retrains the finalists on new seeds, chooses, and only then looks at the test set."""

import dataclasses
import sys

from sweeper.api.study import Study, open_study
from sweeper.driver import disk
from sweeper.errors import InputError, RunError
from sweeper.results import confirmation
from sweeper.session import control
from sweeper.session.child_studies import open_child, run_child
from sweeper.session.held_out import score_on_test
from sweeper.session.stored_spec import stored_spec, workdir_of
from sweeper.session.studies import open_for_run
from sweeper.spec.loading import Overrides, SpecSource
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import contenders, past_limit
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb.link import WandbLink, is_disabled
from sweeper.wording import Say

_COUNTED = ("complete", "diverged")  # any other ending says nothing about the recipe, and is run again


def confirm(
    name: SpecSource | Study,
    *,
    top: int = 3,
    seeds: int = 3,
    overrides: Overrides = (),
    storage: str | None = None,
    quiet: bool = False,
) -> Study:
    """Runs that were already made are kept, so the same call continues, and more `seeds` cost only the new ones."""
    if top < 1 or seeds < 2:
        raise InputError("confirm needs at least one trial (--top) and two seeds (--seeds).")
    study = open_study(name, storage, overrides=overrides)
    study.best()  # says so if nothing is complete
    record, database = study.record(), study.store.database
    spec, same_data = stored_spec(record, name, overrides)

    def remembered(spec: Spec) -> Spec:
        """What is set for these runs is not the study's, but a test set and the metrics are."""
        stored = study.as_stored().spec
        return stored.with_settings({"data.test": spec.data.test, "metrics": spec.metrics} if spec.data else {})

    with Screen(None if quiet else sys.stdout, noun="Run") as screen:
        workdir = workdir_of(record, name)
        setup = open_for_run(
            spec, workdir, database, None, screen.say, trust_data=same_data, remembered=remembered, searches=False
        )[1]
        seen = study.snapshot()
        finalists = [trial for trial in contenders(seen.study, seen.trials) if trial.variant not in seen.study.faults][
            :top
        ]
        untuned = {trial.variant: seen.study.variant(trial.variant).baseline for trial in finalists}
        child, child_setup = open_child(database, dataclasses.replace(setup, untuned=untuned), "confirm", record.uid)
        wanted = [(trial, confirmation.seed_for(spec, trial.number, n)) for n in range(seeds) for trial in finalists]
        with child.change() as change:
            have = {(run.stands_for, run.seed) for run in change.trials() if run.is_open or run.state in _COUNTED}
            for trial, seed in wanted:
                if (trial.number, seed) not in have:
                    change.add(trial.params, stands_for=trial.number, seed=seed, variant=trial.variant)
        screen.say(f"Retraining {confirmation.trials_text([trial.number for trial in finalists])} on {seeds} seeds.")
        with control.serving(database):
            ended = [run for run in run_child(child, child_setup, screen) if run.state in _COUNTED]
        if missing := {(trial.number, seed) for trial, seed in wanted} - {(run.stands_for, run.seed) for run in ended}:
            raise RunError(f"{len(missing)} runs did not finish. Run the same command again to repeat them.")
        runs = {trial.number: [run for run in ended if run.stands_for == trial.number] for trial in finalists}
        result = confirmation.conclude(spec, runs)
        within = _within_limits(seen.study, runs, screen.say)
        if spec.kind.keeps_weights:
            kept = _keep_weights(study, child.name, within, result.choice)
            result = dataclasses.replace(result, keeps_weights=True, weights=kept)
        if result.weights:
            weights = study.record().folder.path / result.weights
            if scores := score_on_test(study.store, setup, seen.trials[result.choice], weights, screen.say):
                result = dataclasses.replace(result, test=scores.metrics)
        with study.store.change() as change:
            change.study.confirmation = result
            change.save_study()
        if not is_disabled(change.study):
            WandbLink(database, change.study, screen.say).close(patience=25)
    return study


def _within_limits(study: StudyRecord, runs: dict[int, list[TrialRecord]], say: Say) -> dict[int, list[TrialRecord]]:
    """Returns the runs whose weights may stand in for their finalist's, and tells of the others."""
    within = {}
    for number, own in runs.items():
        within[number] = [run for run in own if not past_limit(study, run)]
        if reasons := [reason for run in own if (reason := past_limit(study, run))]:
            say(f"On {len(reasons)} of {len(own)} new seeds, trial {number} was past a limit. On one, {reasons[0]}.")
    return within


def _keep_weights(study: Study, child: str, runs: dict[int, list[TrialRecord]], choice: int) -> str | None:
    """One set for each finalist: its own, or where those were not kept, its first new seed's. Returns the choice's."""
    folder, kept = study.record().folder, {}
    for number, own in runs.items():
        paths = [folder.trial(number).weights, *(folder.child(child).trial(run.number).weights for run in own)]
        existing = [path for path in paths if path.exists()]
        kept[number] = str(existing[0].relative_to(folder.path)) if existing else None
        disk.remove(existing[1:])
    return kept[choice]
