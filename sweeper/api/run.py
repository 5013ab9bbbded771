"""`run` and `resume`: drive a study until it is done, paused or broken."""

import contextlib
import functools
import sys
from pathlib import Path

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
from sweeper.store.records import StudyRecord
from sweeper.store.studies import StudyStore
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb.link import WandbLink, is_disabled
from sweeper.wording import Say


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
    lasting = loaded
    if overrides:
        lasting, _ = load_with_folder(spec, _lasting(overrides))
    return _drive(
        loaded,
        workdir,
        database,
        trials=trials,
        budget=budget,
        quiet=quiet,
        trust_data=False,
        stored_timeout=lasting.sweep.timeout,
        written_limits=written_limits(spec),
    )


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
    lasting, _ = stored_spec(record, None, _lasting(overrides))
    return _drive(
        spec,
        workdir_of(record, study),
        opened.store.database,
        trials=trials,
        budget=budget,
        quiet=quiet,
        trust_data=same_data,
        stored_timeout=lasting.sweep.timeout,
    )


def _lasting(overrides: Overrides) -> list[str]:
    """Returns the overrides that the study keeps. A time limit that is given this way is for one run alone."""
    lasting = []
    for assignment in assignments(overrides):
        name, _, _ = assignment.partition("=")
        if name.strip() != "sweep.timeout":
            lasting.append(assignment)
    return lasting


def _drive(
    spec: Spec,
    workdir: Path,
    database: Database,
    *,
    trials: int | None,
    budget: float | str | None,
    quiet: bool,
    trust_data: bool,
    stored_timeout: float | None,
    written_limits: str | None = None,
) -> Study:
    """Opens the study and runs its driver. If a scorer is edited meanwhile, it does both again."""
    trials = plain(trials)
    if trials is not None and trials < 1:
        raise InputError(f"trials must be at least 1, not {trials}.")
    with Screen(None if quiet else sys.stdout) as screen:
        open_store = functools.partial(
            open_for_run,
            spec,
            workdir,
            database,
            trials=trials,
            say=screen.say,
            remembered=lambda settled: settled.with_settings({"sweep.timeout": stored_timeout}),
            budget=plain(budget),
            written_limits=written_limits,
        )
        store, setup = open_store(trust_data=trust_data)
        halt = _run_driver(store, setup, screen)
        while halt is not None and halt.cause is HaltCause.SCORER_CHANGED:
            old_fingerprints = setup.fingerprints
            store, setup = open_store(trust_data=True)
            if setup.fingerprints == old_fingerprints:
                raise RunError(f"{halt.sentence} Yet it is unchanged here. Do all nodes see the same file?")
            halt = _run_driver(store, setup, screen)
        study = Study(store)
        _report_ending(study, halt, screen.say)
    return study


def _report_ending(study: Study, halt: Halt | None, say: Say) -> None:
    """Raises if the run was interrupted, broke down or completed no trial. Of any other pause it only tells."""
    if halt is None:
        if not any(trial.state == "complete" for trial in study.snapshot().trials):
            raise RunError(f"No trial completed. See why with: sweeper trials {study.argument}")
        return
    message = f"{halt.sentence}\nContinue with: sweeper resume {study.argument}"
    if halt.signal_number is not None:
        raise Interrupted(message, halt.signal_number)
    if halt.is_failure:
        raise RunError(message)
    say(message)


def _run_driver(store: StudyStore, setup: Setup, screen: Screen) -> Halt | None:
    """Runs the driver beside the W&B publisher, tidies up, and scores the winner of a finished study."""
    with control.serving(store.database):
        driver = Driver(store, setup, screen)
        record = driver.claims.study
        link = _start_wandb(store.database, record, screen.say)
        halt = None
        try:
            halt = driver.run()
            trials = driver.claims.trials.values()
            disk.remove([*disk.leftovers(record.folder, trials), *disk.surplus_weights(record, trials)])
            if halt is None and setup.spec.kind.keeps_weights:
                _test_winner(Study(store), setup, screen)
        finally:
            screen.clear()
            if link is not None:
                link.close(patience=25, in_all=_most_seconds_for_wandb(driver, halt))
    return halt


def _start_wandb(database: Database, record: StudyRecord, say: Say) -> WandbLink | None:
    with contextlib.suppress(OSError):  # A full disk is for the driver to report.
        if not is_disabled(record):
            return WandbLink(database, record, say)
    return None


def _most_seconds_for_wandb(driver: Driver, halt: Halt | None) -> float | None:
    """Returns how long W&B may take to catch up. Only a run that a signal ended sets a limit."""
    if halt is None or not halt.signal_number:
        return None
    if driver.at_once:
        return 2
    return 10


def _test_winner(study: Study, setup: Setup, screen: Screen) -> None:
    """Scores the winner on the test set. The study is done without this score, so a failure does not fail the run."""
    winner = study.snapshot().winner
    if winner is None or winner.variant not in setup.variants:
        return
    weights = study.best().weights
    if not weights:
        return
    screen.clear()
    try:
        score_on_test(study.store, setup, winner, Path(weights), screen.say)
    except RunError as error:
        screen.say(
            f"The winner could not be scored on the test set: {error}\n  Try again: sweeper resume {study.argument}"
        )
