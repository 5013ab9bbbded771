"""Brings what an earlier release stored into today's format. No other code knows an older one.

A store and a study's folder each carry their own format, since a folder may not be at hand when its store is opened.
Each step may be killed at any point: it has then changed nothing, or is finished when it runs again.
"""

from pathlib import Path

import sqlalchemy as sql

from sweeper import launchers
from sweeper.errors import InputError
from sweeper.migrations import to_format_2
from sweeper.migrations.to_format_2.origins import recover_origin
from sweeper.protocol.folders import StudyFolder
from sweeper.store import leases, places, schema
from sweeper.store.database import Database
from sweeper.store.records import DriverRecord
from sweeper.store.studies import StudyStore, folder_format, list_studies, mark_folder, owner_of

__all__ = ["migrate_folder", "migrate_store", "recover_origin"]

_STEPS = {2: to_format_2}  # by the format that each leads to


def migrate_store(database: Database) -> None:
    """Brings the store into today's format, in one transaction."""
    if database.stored_format() in (None, schema.FORMAT):
        return
    with database.setting_up(), database.writing() as connection:
        version = schema.stored_format(connection, database.shown)  # another process may have been here first
        assert version is not None
        for step in range(version + 1, schema.FORMAT + 1):
            _refuse_if_running(database, connection)
            _STEPS[step].migrate_store(connection)
            connection.execute(sql.update(schema.formats).values(version=step))


def _refuse_if_running(database: Database, connection: sql.Connection) -> None:
    """Refuses while an earlier release's driver runs, since it would go on writing records in its own format."""
    drivers = [DriverRecord.loads(body) for body in connection.scalars(sql.select(schema.drivers.c.body))]
    for driver in leases.living(drivers, database.now(connection)):
        if not (launchers.has_ended(driver.job) or places.works_on_another_copy(driver, database.file)):
            raise InputError(
                f"An earlier release of sweeper is running a study in {database.shown} (process {driver.pid} on "
                f"{driver.host}), so the store cannot be upgraded yet. Let it finish, or pause it with Ctrl-C or "
                "SIGTERM, and run this again."
            )


def migrate_folder(store: StudyStore, path: Path | None = None) -> None:
    """Migrates the study's folder, and those of its child studies.

    `path` is where the folder lies, if not where the store says.
    """
    with store.read() as reader:
        study = reader.study
    folder = StudyFolder(path) if path else study.folder
    if owner_of(folder) != store.uid or folder_format(folder) == schema.FORMAT:
        return
    from filelock import FileLock

    with FileLock(folder.lock):
        for child in list_studies(store.database):
            if child.name.startswith(f"{store.name}/"):
                migrate_folder(child, folder.child(child.name).path)
        for step in range(folder_format(folder) + 1, schema.FORMAT + 1):
            _STEPS[step].migrate_folder(store, study, folder)
            mark_folder(folder, store.uid, step)
