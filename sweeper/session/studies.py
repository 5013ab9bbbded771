"""Creates a study in the store, or continues it."""

import dataclasses
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from sweeper import launchers, migrations
from sweeper.driver.kinds import Setup
from sweeper.errors import InputError
from sweeper.migrations import kept_defaults
from sweeper.protocol.folders import StudyFolder
from sweeper.search.trials import Earlier
from sweeper.session.identity import IdentityChanged, may_correct, refuse_changes, start_again
from sweeper.session.inputs import require_eval_set
from sweeper.session.preflight import Purpose, set_up
from sweeper.session.preflight.earlier_studies import earlier_studies
from sweeper.session.preflight.rehearsal import rehearse
from sweeper.session.rescoring import rescore
from sweeper.session.totals import about_totals, set_totals
from sweeper.session.variant_records import remember_variants
from sweeper.spec.budget import checked_budget
from sweeper.spec.identity import identity_of
from sweeper.spec.loading.rules import class_fault
from sweeper.spec.settings import Spec
from sweeper.store import leases, moving, places
from sweeper.store.database import Database
from sweeper.store.records import StudyRecord
from sweeper.store.studies import (
    StudyChange,
    StudyReader,
    StudyStore,
    create_study,
    find_study,
    list_studies,
    mark_folder,
)
from sweeper.wording import Say


def open_for_run(
    spec: Spec,
    workdir: Path,
    database: Database,
    trials: int | None,
    say: Say,
    *,
    trust_data: bool = False,
    purpose: Purpose = "train",
    remembered: Callable[[Spec], Spec] = lambda spec: spec,
    budget: float | str | None = None,
    searches: bool = True,
    written_limits: str | None = None,
) -> tuple[StudyStore, Setup]:
    """Sets a study up, stores its settings, and returns all that a driver needs.

    `remembered` gives the spec to store, where some of `spec` is for this run alone. Without `searches`, the caller
    adds no trial to the study. `written_limits` are the spec file's, if there is one.
    """
    request = _Request(
        workdir=workdir,
        trials=trials,
        budget=checked_budget(budget),
        trust_data=trust_data,
        purpose=purpose,
        remembered=remembered,
        searches=searches,
        written_limits=written_limits,
        say=say,
    )
    migrations.migrate_store(database)
    forget_ended_jobs(database)
    database.refuse_if_held()
    store = find_study(database, spec.study)
    if store is None:
        return _begin(spec, database, request)
    return store, _continue(spec, store, request)


@dataclasses.dataclass(frozen=True)
class _Request:
    """Holds what a command asks for beside its spec: the arguments of `open_for_run`."""

    workdir: Path
    trials: int | None
    budget: float | str | None
    trust_data: bool
    purpose: Purpose
    remembered: Callable[[Spec], Spec]
    searches: bool
    written_limits: str | None
    say: Say


def _begin(spec: Spec, database: Database, request: _Request) -> tuple[StudyStore, Setup]:
    _check_folder_is_free(spec, database)
    request.say(f"New study {spec.study} in {spec.folder} (store: {database.shown})")
    earlier = _prepare_search(spec, database, request, learnt_from=[])
    setup = set_up(spec, request.workdir, None, request.say, request.trust_data, request.purpose)
    record = StudyRecord(
        name=setup.spec.study,
        uid=uuid.uuid4().hex,
        settings=request.remembered(setup.spec).model_dump(mode="json"),
        workdir=str(request.workdir),
        trials=setup.spec.sweep.trials,
        identity=identity_of(setup.spec, setup.model_commit, setup.data_digest),
        created=time.time(),
        budget=setup.spec.sweep.budget,
        scored_with=dict(setup.fingerprints),
    )
    remember_variants(record, setup)  # so that a study never lacks the commits that it is pinned to
    store = create_study(database, record)
    study = _store_setup(store, setup, request, corrected=[])
    return store, _for_driver(setup, study, earlier)


def _continue(spec: Spec, store: StudyStore, request: _Request) -> Setup:
    database = store.database
    say = request.say
    database.output_dirs[store.uid] = Path(spec.output_dir)  # a study stays in its folder, unless that was moved
    with store.read() as reader:
        stored = reader.study
        _check_other_copies(reader, say)
        needed = {trial.variant for trial in reader.trials() if trial.is_open}
    spec = spec.with_settings({"output_dir": stored.settings["output_dir"]})
    spec = moving.with_stored_choices(spec, stored)
    migrations.migrate_folder(store, spec.folder)
    spec = kept_defaults.with_kept_defaults(spec, stored)
    require_eval_set(spec)
    say(f"Continuing {spec.study} in {spec.folder} (store: {database.shown})")
    kept_defaults.tell(spec, stored, say)
    earlier = _prepare_search(spec, database, request, learnt_from=stored.spec.sweep.learn_from)
    corrected: list[str] = []
    try:
        setup = set_up(spec, request.workdir, stored, say, request.trust_data, request.purpose, needed)
    except IdentityChanged as refusal:
        with store.read() as reader:
            if not may_correct(reader, spec):
                raise
        setup = set_up(spec, request.workdir, None, say, trust_data=False, purpose=request.purpose)
        corrected = refusal.names
    if not corrected:
        answers = setup.question_count if request.searches else None
        rescore(store, setup.spec, request.workdir, setup.fingerprints, say, answers=answers)
    study = _store_setup(store, setup, request, corrected)
    return _for_driver(setup, study, earlier)


def _store_setup(store: StudyStore, setup: Setup, request: _Request, corrected: list[str]) -> StudyRecord:
    """Stores this run's settings in one transaction. `corrected` names what the study takes as its new identity."""
    lasting = request.remembered(setup.spec)
    with store.change() as change:
        study = change.study
        _update_identity(change, setup, is_corrected=bool(corrected))
        set_totals(study, lasting, request.trials, request.budget)
        is_new_space = study.spec.search != lasting.search
        study.settings = lasting.model_dump(mode="json")
        study.workdir = str(request.workdir)
        if request.written_limits is not None:
            study.written_limits = request.written_limits
        remember_variants(study, setup)
        for key, variant in setup.variants.items():
            change.save_questions(variant.questions, key)
        if corrected:
            study.scored_with = dict(setup.fingerprints)
            request.say(start_again(change, corrected))
        change.save_space()
        mark_folder(study.folder, study.uid)
        trials = change.trials()
    if request.searches:
        line = about_totals(study, trials, is_new_space)
        if line:
            request.say(line)
    return study


def _update_identity(change: StudyChange, setup: Setup, *, is_corrected: bool) -> None:
    """Checks the identity once more, since another process may have changed the study during the setup."""
    study = change.study
    identity = identity_of(setup.spec, setup.model_commit, setup.data_digest)
    if is_corrected and may_correct(change, setup.spec):
        study.identity = identity
        study.full_group_size = None
        study.forget_variants()
    refuse_changes(study, setup.spec, setup.model_commit, setup.data_digest)
    study.identity = identity | study.identity


def _for_driver(setup: Setup, study: StudyRecord, earlier: list[Earlier]) -> Setup:
    """Returns the setup with the earlier studies, and with a command that runs this copy of the project."""
    spec = setup.spec
    if spec.command:
        spec = spec.with_settings({"command": moving.own_command(study, spec.command)})
    return dataclasses.replace(setup, spec=spec, earlier=earlier)


def _check_other_copies(reader: StudyReader, say: Say) -> None:
    """Refuses to run beside a driver in another copy: each would take over trials without their checkpoints."""
    study = reader.study
    for driver in leases.living(reader.drivers(), reader.now()):
        if places.works_in_another_folder(driver, study):
            raise InputError(
                f"{study.name} is running in {driver.folder}, and {study.folder.path} is another copy of that folder "
                "on the same store. Wait for it, or start another study with --set study=NAME."
            )
    if original := reader.original_on_same_store():
        say(
            f"This is a copy of {original}, and both are one study in {reader.database.shown}. The original will list "
            "the trials that run here, but their files stay here."
        )


def _prepare_search(spec: Spec, database: Database, request: _Request, learnt_from: list[str]) -> list[Earlier]:
    """Checks the sampler and the pruner, and returns the studies to learn from.

    Their classes may have gone since the spec was stored. `learnt_from` is the stored `sweep.learn_from`.
    """
    if not request.searches:
        return []
    for role in ("sampler", "pruner"):
        if fault := class_fault(spec, role, request.workdir):
            raise InputError(fault)
    rehearse(spec, request.workdir)
    return earlier_studies(spec, database, learnt_from, request.say)


def _check_folder_is_free(spec: Spec, database: Database) -> None:
    folder = StudyFolder(spec.folder)
    if folder.trials.exists() and find_study(database, spec.study) is None:
        raise InputError(
            f"{folder.path} holds the trials of a study that is not in {database.shown}. Pass the --storage that it "
            "was run with, or choose another name (--set study=NAME), or remove the folder."
        )


def forget_ended_jobs(database: Database) -> None:
    """Removes the leases of drivers whose cluster job has ended. They are dead, on whatever node they ran."""
    if database.mailbox:
        lease = database.mailbox.read_lease()
        if lease and launchers.has_ended(lease["job"]):
            database.mailbox.lease.unlink(missing_ok=True)
    if database.holder() or not launchers.has_queue():
        return
    for store in list_studies(database):
        with store.read() as reader:
            drivers = reader.drivers()
        for driver in drivers:
            if launchers.has_ended(driver.job):
                with store.change() as change:
                    change.remove_driver(driver.id)
