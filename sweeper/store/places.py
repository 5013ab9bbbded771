"""Where a study's folder is now, in a project that may have been moved or copied since the study was stored."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from sweeper.store.database import Database
from sweeper.store.records import DriverRecord, StudyRecord

Holds = Callable[[Path], bool]  # whether an output folder holds the study's folder


def output_dir_of(study: StudyRecord, database: Database, holds: Holds) -> Path:
    """Returns the output folder that holds the study now.

    Once it is found, it stays the same for this `database`, whatever a driver in another copy stores.
    """
    stored = Path(study.settings["output_dir"])
    bare_copies = []
    if database.file:
        if holds(database.file.parent):
            return database.file.parent
        bare_copies = list(_of_a_bare_copy(stored, database.file))
    for candidate in _candidates(study, database):
        if candidate in bare_copies or holds(candidate):
            database.output_dirs[study.parent or study.uid] = candidate
            return candidate
    return stored


def _candidates(study: StudyRecord, database: Database) -> Iterator[Path]:
    """Yields where the output folder may be, the likeliest first.

    A SQLite file tells which project it belongs to. With a store elsewhere, the current folder does.
    """
    stored = Path(study.settings["output_dir"])
    if known := database.output_dirs.get(study.parent or study.uid):
        yield known
    if database.file:
        for candidate in _around(database.file.parent, stored):
            workdir = counterpart(study.workdir, stored, candidate)
            if database.file.is_relative_to(candidate.parent) or database.file.is_relative_to(workdir):
                yield candidate
    if database.opened_in:
        yield from _around(database.opened_in, stored)
    if not database.file:  # the copy that last ran it may have been removed
        yield stored
        yield from map(Path, study.homes)


def _around(folder: Path, stored: Path) -> Iterator[Path]:
    """Yields where the output folder would be if `folder`, or one above it, were a copy of one that held it."""
    for anchor in (folder, *folder.parents):
        for before in (stored, *stored.parents):
            yield anchor / stored.relative_to(before)


def _of_a_bare_copy(stored: Path, file: Path) -> Iterator[Path]:
    """Yields the output folder of a store that was copied without the study's folder, while the original is there."""
    for before in (stored, *stored.parents):
        candidate = file.parent / stored.relative_to(before)
        if candidate.name == stored.name and candidate.is_dir() and _is_another(before / file.name, file):
            yield candidate


def counterpart(path: str | Path, before: str | Path, now: Path) -> Path:
    """Returns what lies to the output folder `now` as `path` did to the output folder `before`."""
    return Path(os.path.normpath(now / os.path.relpath(path, before)))


def original_on_same_store(study: StudyRecord, database: Database, holds: Holds) -> Path | None:
    """Returns the study's first folder, if this one is a copy of it that has no store of its own."""
    here = Path(study.settings["output_dir"])
    first = next((home for home in map(Path, study.homes) if holds(home)), None)
    if first is None or not _is_another(first, here):
        return None
    file = database.file
    if file and (file.parent == here or _is_another(counterpart(file, here, first), file)):
        return None
    return first / study.name


def works_on_another_copy(driver: DriverRecord, file: Path | None) -> bool:
    """Tells whether a driver has another SQLite file open. A copy of a store in use lists the original's drivers."""
    return file is not None and driver.store_file is not None and _is_another(Path(driver.store_file), file)


def works_in_another_folder(driver: DriverRecord, study: StudyRecord) -> bool:
    return driver.folder is not None and _is_another(Path(driver.folder), study.folder.path)


def _is_another(path: Path, other: Path) -> bool:
    """Tells whether both exist, and are not one file under two names."""
    try:
        return not path.samefile(other)
    except OSError:
        return False
