"""Child studies: runs that are not trials, such as a finalist's new seeds. The same driver runs and resumes them."""

import dataclasses
import time
import uuid
from typing import Any

from sweeper.driver.kinds import Setup
from sweeper.driver.loop import Driver
from sweeper.errors import Interrupted, RunError
from sweeper.store.database import Database
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore, create_study, find_study, mark_folder
from sweeper.tracking.terminal import Screen


def open_child(database: Database, setup: Setup, purpose: str, parent: str, **sweep: Any) -> tuple[StudyStore, Setup]:
    """Creates or continues a child study, which samples and prunes nothing: it runs what is added to it.

    `parent` is the uid of the study that it serves. `sweep` changes more settings of that section.
    """
    fixed = {"pruner": "none", "keep_top": 2**31, "start_from": [], "budget": None, **sweep}
    spec = setup.spec.with_settings({f"sweep.{name}": value for name, value in fixed.items()})
    name = f"{spec.study}/{purpose}"
    settings = spec.model_dump(mode="json")
    record = StudyRecord(
        name=name,
        uid=uuid.uuid4().hex,
        settings=settings,
        workdir=str(setup.workdir),
        trials=0,
        identity={},
        created=time.time(),
        parent=parent,
    )
    store = find_study(database, name) or create_study(database, record)
    with store.change() as change:
        change.study.settings = settings
        change.study.workdir = str(setup.workdir)
        change.save_space()
        mark_folder(change.study.folder, change.study.uid)
    return store, dataclasses.replace(setup, spec=spec)


def run_child(store: StudyStore, setup: Setup, screen: Screen) -> list[TrialRecord]:
    """Drives a child study to its end, and returns all its runs."""
    halt = Driver(store, setup, screen).run()
    screen.clear()
    if halt is not None:
        message = f"{halt.sentence}\nRun the same command again to go on."
        if halt.signal_number is not None:
            raise Interrupted(message, halt.signal_number)
        raise RunError(message)
    with store.read() as reader:
        return reader.trials()
