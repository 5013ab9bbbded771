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
    """It samples nothing and prunes nothing: it runs what is added to it. `sweep` changes more settings."""
    fixed = {"pruner": "none", "keep_top": 2**31, "start_from": [], "budget": None, **sweep}
    spec = setup.spec.with_settings({f"sweep.{name}": value for name, value in fixed.items()})
    name, settings = f"{spec.study}/{purpose}", spec.model_dump(mode="json")
    new = StudyRecord(name, uuid.uuid4().hex, settings, str(setup.workdir), 0, {}, time.time(), parent=parent)
    store = find_study(database, name) or create_study(database, new)
    with store.change() as change:
        change.study.settings = settings
        change.study.workdir = str(setup.workdir)
        change.save_space()
        mark_folder(change.study.folder, change.study.uid)
    return store, dataclasses.replace(setup, spec=spec)


def run_child(store: StudyStore, setup: Setup, screen: Screen) -> list[TrialRecord]:
    halt = Driver(store, setup, screen).run()
    screen.clear()
    if halt is not None:
        message = f"{halt.sentence}\nRun the same command again to go on."
        raise RunError(message) if halt.signal_number is None else Interrupted(message, halt.signal_number)
    with store.read() as reader:
        return reader.trials()
