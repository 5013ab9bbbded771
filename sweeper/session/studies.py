"""Creates a study in the store, or continues it."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path

from sweeper import launchers
from sweeper.driver.kinds import Setup
from sweeper.errors import InputError
from sweeper.protocol.folders import StudyFolder
from sweeper.session.identity import IdentityChanged, may_correct, refuse_changes, start_again
from sweeper.session.preflight import Purpose, set_up
from sweeper.spec.identity import identity_of
from sweeper.spec.settings import Spec
from sweeper.store.database import Database
from sweeper.store.records import StudyRecord
from sweeper.store.studies import StudyStore, create_study, find_study, list_studies, mark_folder, owner_of
from sweeper.wording import Say


def open_for_run(
    spec: Spec,
    workdir: Path,
    database: Database,
    trials: int | None,
    say: Say,
    trust_data: bool = False,
    purpose: Purpose = "train",
    remembered: Callable[[Spec], Spec] = lambda spec: spec,
) -> tuple[StudyStore, Setup]:
    """`remembered` gives the spec to store, where some of `spec` is for this run alone."""
    forget_ended_jobs(database)
    database.refuse_if_held()
    store, stored = find_study(database, spec.study), None
    if store is not None:
        with store.read() as reader:
            stored = reader.study
        if owner_of(StudyFolder(spec.folder)) != stored.uid:  # a study stays in its folder, unless that was moved
            spec = spec.with_settings({"output_dir": stored.settings["output_dir"]})
    else:
        _check_folder_is_free(spec, database)
    say(f"{'Continuing' if stored else 'New study'} {spec.study} in {spec.folder} (store: {database.shown})")
    corrected: list[str] = []
    try:
        setup = set_up(spec, workdir, stored, say, trust_data, purpose)
    except IdentityChanged as refusal:
        assert store is not None
        with store.read() as reader:
            if not may_correct(reader, spec):
                raise
        setup, corrected = set_up(spec, workdir, None, say, False, purpose), refusal.names
    spec, commit = setup.spec, setup.model_commit
    lasting, facts = remembered(spec), identity_of(spec, commit, setup.data_digest)
    settings = lasting.model_dump(mode="json")
    if store is None:
        new = StudyRecord(
            spec.study, uuid.uuid4().hex, settings, str(workdir), spec.sweep.trials, facts, time.time(), commit
        )
        store = create_study(database, new)
    with store.change() as change:
        study = change.study
        if corrected and may_correct(change, spec):
            study.identity, study.model_commit = facts, commit
        refuse_changes(study, spec, commit, setup.data_digest)
        if trials is not None or study.spec.sweep.trials != lasting.sweep.trials:  # else an earlier --trials holds
            study.trials = trials or lasting.sweep.trials
        is_new_space = study.spec.search != lasting.search
        study.settings, study.workdir, study.identity = settings, str(workdir), facts | study.identity
        study.data = setup.data_path.name if setup.data_path else None
        if corrected:
            say(start_again(change, corrected))
        change.save_space()
        mark_folder(study)
        count = change.count()
    if spec.search and study.target < study.trials:
        say(f"The search space has only {study.target - study.spare} points, so {study.target} trials will run in all.")
    elif is_new_space and count >= study.trials:
        say(f"The search space has changed, but the study has all its trials. To try it, add --trials {count + 8}.")
    return store, setup


def _check_folder_is_free(spec: Spec, database: Database) -> None:
    folder = StudyFolder(spec.folder)
    if folder.trials.exists() and find_study(database, spec.study) is None:
        raise InputError(
            f"{folder.path} holds the trials of a study that is not in {database.shown}. Pass the --storage that it "
            "was run with, or choose another name (--set study=NAME), or remove the folder."
        )


def forget_ended_jobs(database: Database) -> None:
    """A driver whose job has ended is dead, on whatever node it ran. Nobody need wait for its lease."""
    if database.mailbox and (lease := database.mailbox.read_lease()) and launchers.has_ended(lease["job"]):
        database.mailbox.lease.unlink(missing_ok=True)
    for store in () if database.holder() or not launchers.has_queue() else list_studies(database):
        with store.read() as reader:
            drivers = reader.drivers()
        for driver in drivers:
            if launchers.has_ended(driver.job):
                with store.change() as change:
                    change.remove_driver(driver.id)
