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
from sweeper.search.budget import is_finished
from sweeper.search.trials import Earlier
from sweeper.session.earlier_studies import earlier_studies
from sweeper.session.identity import IdentityChanged, may_correct, refuse_changes, start_again
from sweeper.session.inputs import require_eval_set
from sweeper.session.preflight import Purpose, set_up
from sweeper.session.rehearsal import rehearse
from sweeper.session.rescoring import rescore
from sweeper.session.variant_records import remember_variants
from sweeper.spec.budget import checked_budget
from sweeper.spec.identity import identity_of
from sweeper.spec.loading.rules import class_fault
from sweeper.spec.settings import Spec
from sweeper.store import leases, moving, places
from sweeper.store.database import Database
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyReader, StudyStore, create_study, find_study, list_studies, mark_folder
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
    budget: float | str | None = None,
    searches: bool = True,
    written_limits: str | None = None,
) -> tuple[StudyStore, Setup]:
    """`remembered` gives the spec to store, where some of `spec` is for this run alone.

    Without `searches`, the caller adds no trial to the study. `written_limits` are the spec file's, if there is one.
    """
    budget = checked_budget(budget)
    migrations.migrate_store(database)
    forget_ended_jobs(database)
    database.refuse_if_held()
    store, stored, needed = find_study(database, spec.study), None, set[str]()
    if store is not None:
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
    else:
        _check_folder_is_free(spec, database)
    say(f"{'Continuing' if stored else 'New study'} {spec.study} in {spec.folder} (store: {database.shown})")
    if stored:
        kept_defaults.tell(spec, stored, say)
    earlier = _guides(spec, workdir, database, stored, say) if searches else []
    corrected: list[str] = []
    try:
        setup = set_up(spec, workdir, stored, say, trust_data, purpose, needed)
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
            name=spec.study,
            uid=uuid.uuid4().hex,
            settings=settings,
            workdir=str(workdir),
            trials=spec.sweep.trials,
            identity=facts,
            created=time.time(),
            budget=spec.sweep.budget,
            scored_with=dict(setup.fingerprints),
        )
        remember_variants(new, setup)  # so that a study never lacks the commits that it is pinned to
        store = create_study(database, new)
    elif not corrected:
        rescore(store, spec, workdir, setup.fingerprints, say, setup.question_count if searches else None)
    with store.change() as change:
        study = change.study
        if corrected and may_correct(change, spec):
            study.identity = facts
            study.forget_variants()
        refuse_changes(study, spec, commit, setup.data_digest)
        _set_totals(study, lasting, trials, budget)
        is_new_space = study.spec.search != lasting.search
        study.settings, study.workdir, study.identity = settings, str(workdir), facts | study.identity
        if written_limits is not None:
            study.written_limits = written_limits
        remember_variants(study, setup)
        for key, variant in setup.variants.items():
            change.save_questions(variant.questions, key)
        if corrected:
            study.scored_with = dict(setup.fingerprints)
            say(start_again(change, corrected))
        change.save_space()
        mark_folder(study.folder, study.uid)
        known = change.trials()
    if searches and (line := _about_totals(study, known, is_new_space)):
        say(line)
    if spec.command:
        spec = spec.with_settings({"command": moving.own_command(study, spec.command)})
    return store, dataclasses.replace(setup, spec=spec, earlier=earlier)


def _check_other_copies(reader: StudyReader, say: Say) -> None:
    """Drivers in two folders would take over each other's trials without their checkpoints."""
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


def _guides(spec: Spec, workdir: Path, database: Database, stored: StudyRecord | None, say: Say) -> list[Earlier]:
    """Also checks the sampler's and the pruner's classes, which may have gone since the spec was stored."""
    if fault := class_fault(spec, "sampler", workdir) or class_fault(spec, "pruner", workdir):
        raise InputError(fault)
    rehearse(spec, workdir)
    return earlier_studies(spec, database, stored.spec.sweep.learn_from if stored else [], say)


def _about_totals(study: StudyRecord, trials: list[TrialRecord], is_new_space: bool) -> str | None:
    count, more = len(trials), f"--trials {len(trials) + 8}"
    if study.budget is not None and is_finished(study, trials) and count < study.target:
        return "The budget is spent. To go on, give a larger total with --budget."
    if study.budget is not None:
        return (
            f"The study has all its trials. To spend more of its budget, add {more}." if count >= study.asked else None
        )
    if study.spec.search and study.target < study.trials:
        return (
            f"The search space has only {study.target - study.spare} points, so {study.target} trials will run in all."
        )
    if is_new_space and count >= study.trials:
        return f"The search space has changed, but the study has all its trials. To try it, add {more}."
    return None


def _set_totals(study: StudyRecord, spec: Spec, trials: int | None, budget: float | str | None) -> None:
    """An earlier `--trials` or `--budget` holds until the spec's own value changes."""
    before, sweep = study.spec.sweep, spec.sweep
    if trials is not None or (study.trials_from == "flag" and before.trials == sweep.trials):
        study.trials, study.trials_from = trials or study.trials, "flag"
    else:
        study.trials, study.trials_from = sweep.trials, "spec" if "trials" in sweep.model_fields_set else "default"
    if budget is not None or before.budget != sweep.budget:
        study.budget = budget or sweep.budget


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
