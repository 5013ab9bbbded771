"""Changes several files of a folder so that no kill leaves only some of them changed for good."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def is_half_changed(folder: Path) -> bool:
    """Tells whether files were staged for the folder, and a kill came before all were moved in."""
    return _staged(folder).exists()


def stage(folder: Path, write: Callable[[Path], None]) -> None:
    """Has `write` put the new files in an empty folder. They count once all are there."""
    partial = folder.with_name(f"{folder.name}.staging")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    write(partial)
    for path in partial.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    partial.rename(_staged(folder))


def apply(folder: Path, finish: Callable[[], None]) -> None:
    """Moves the staged files in, and calls `finish`. After a kill, it can be called again."""
    staged = _staged(folder)
    for file in sorted(filter(Path.is_file, staged.rglob("*"))):
        target = folder / file.relative_to(staged)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
    finish()
    shutil.rmtree(staged)


def _staged(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.staged")
