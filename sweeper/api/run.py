"""`run` and `resume`."""

import contextlib
import sys
from pathlib import Path
from typing import IO

from sweeper.api.study import Study, open_study
from sweeper.driver import disk
from sweeper.driver.endings import Halt, HaltCause
from sweeper.driver.kinds import Setup
from sweeper.driver.loop import Driver
from sweeper.errors import InputError, Interrupted, RunError
from sweeper.session import control
from sweeper.session.given_limits import written_limits
from sweeper.session.held_out import score_on_test
from sweeper.session.stored_spec import stored_spec, workdir_of
from sweeper.session.studies import open_for_run
from sweeper.spec.loading import Overrides, SpecSource, assignments, load_with_folder
from sweeper.spec.loading.document import plain
from sweeper.spec.settings import Spec
from sweeper.store.database import Database, choose_url
from sweeper.store.studies import StudyStore
from sweeper.store.views import winner_of
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb.link import WandbLink, is_disabled


def run(
    spec: SpecSource,
    *,
    overrides: Overrides = (),
    storage: str | None = None,
    trials: int | None = None,
    budget: float | str | None = None,
    quiet: bool = False,
) -> Study:
    """Starts or continues the study that a spec file or dict describes. `overrides` are as for `--set`."""
    loaded, workdir = load_with_folder(spec, overrides)
    database = Database(choose_url(storage, loaded.storage, loaded.output_dir))
    timeout = load_with_folder(spec, _lasting(overrides))[0].sweep.timeout if overrides else loaded.sweep.timeout
    stream = None if quiet else sys.stdout
    return _drive(loaded, workdir, database, trials, budget, stream, False, timeout, written_limits(spec))


def resume(
    study: SpecSource | Study,
    *,
    overrides: Overrides = (),
    storage: str | None = None,
    trials: int | None = None,
    budget: float | str | None = None,
    quiet: bool = False,
) -> Study:
    """Continues a study from its stored spec. Neither the YAML file nor the data files are needed."""
    opened = open_study(study, storage=storage, overrides=overrides)
    record = opened.as_stored().record()
    spec, same_data = stored_spec(record, None, overrides)
    stream, timeout = None if quiet else sys.stdout, stored_spec(record, None, _lasting(overrides))[0].sweep.timeout
    return _drive(spec, workdir_of(record, study), opened.store.database, trials, budget, stream, same_data, timeout)


def _lasting(overrides: Overrides) -> list[str]:
    """A time limit that is given on the command line is for that run alone."""
    return [each for each in assignments(overrides) if each.partition("=")[0].strip() != "sweep.timeout"]


def _drive(
    spec: Spec,
    workdir: Path,
    database: Database,
    trials: int | None,
    budget: float | str | None,
    stream: IO[str] | None,
    trust_data: bool,
    stored_timeout: float | None,
    written_limits: str | None = None,
) -> Study:
    def remembered(spec: Spec) -> Spec:
        return spec.with_settings({"sweep.timeout": stored_timeout})

    trials = plain(trials)
    if trials is not None and trials < 1:
        raise InputError(f"trials must be at least 1, not {trials}.")
    with Screen(stream) as screen:
        halt, fingerprints = None, None
        while halt is None or halt.cause is HaltCause.SCORER_CHANGED:
            store, setup = open_for_run(
                spec,
                workdir,
                database,
                trials,
                screen.say,
                trust_data=trust_data,
                remembered=remembered,
                budget=plain(budget),
                written_limits=written_limits,
            )
            if halt and setup.fingerprints == fingerprints:
                raise RunError(f"{halt.sentence} Yet it is unchanged here. Do all nodes see the same file?")
            study, fingerprints, trust_data = Study(store), setup.fingerprints, True
            if (halt := _run_driver(store, setup, screen)) is None:
                break
        if halt is not None:
            message = f"{halt.sentence}\nContinue with: sweeper resume {study.argument}"
            if halt.signal_number is not None:
                raise Interrupted(message, halt.signal_number)
            if halt.is_failure:
                raise RunError(message)
            screen.say(message)
        elif not any(trial.state == "complete" for trial in study.snapshot().trials):
            raise RunError(f"No trial completed. See why with: sweeper trials {study.argument}")
    return study


def _run_driver(store: StudyStore, setup: Setup, screen: Screen) -> Halt | None:
    with control.serving(store.database):
        driver = Driver(store, setup, screen)
        record, link, halt = driver.claims.study, None, None
        with contextlib.suppress(OSError):  # a full disk is for the driver to report
            link = None if is_disabled(record) else WandbLink(store.database, record, screen.say)
        try:
            halt = driver.run()
            known = driver.claims.trials.values()
            disk.remove([*disk.leftovers(record.folder, known), *disk.surplus_weights(record, known)])
            if halt is None and setup.spec.kind.keeps_weights:
                _test_winner(Study(store), setup, screen)
        finally:
            screen.clear()
            if link is not None:
                link.close(patience=25, in_all=(2 if driver.at_once else 10) if halt and halt.signal_number else None)
    return halt


def _test_winner(study: Study, setup: Setup, screen: Screen) -> None:
    """The study is done without this score, so a failure here does not fail the run."""
    seen = study.snapshot()
    winner = winner_of(seen.study, seen.trials)
    if winner is None or winner.variant not in setup.variants or not (weights := study.best().weights):
        return
    screen.clear()
    try:
        score_on_test(study.store, setup, winner, Path(weights), screen.say)
    except RunError as error:
        screen.say(
            f"The winner could not be scored on the test set: {error}\n  Try again: sweeper resume {study.argument}"
        )
