"""Lets an export's folder appear whole or not at all, and clears up after an export that was killed."""

import contextlib
import glob
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from sweeper.driver import signals
from sweeper.errors import InputError

_LOCK = "exporting.lock"


@dataclass(frozen=True)
class Stage:
    files: Path  # what is moved into place
    scratch: Path


def refuse_used(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Name a new one.")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """Yields empty folders that are hidden beside `folder`. If the block ends well, the files are moved over."""
    _remove_abandoned(folder)
    hidden = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    stage = Stage(files=hidden / "files", scratch=hidden / "scratch")
    with signals.raised():
        try:
            stage.files.mkdir(parents=True)
            stage.scratch.mkdir()
            with FileLock(hidden / _LOCK):
                yield stage
                _move(stage.files, folder)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for lock in folder.parent.glob(f".{glob.escape(folder.name)}.????????/{_LOCK}"):
        with contextlib.suppress(Timeout, OSError):
            with FileLock(lock, timeout=0):
                pass  # its export is dead
            shutil.rmtree(lock.parent)


def _move(files: Path, folder: Path) -> None:
    refuse_used(folder)  # another export may have filled it meanwhile
    if folder.exists():  # it may be a mount, or someone's working directory
        for path in files.iterdir():
            shutil.move(path, folder)
    else:
        files.rename(folder)
