"""A project that was moved or copied, with its SQLite store, goes on where it now is."""

import os
from pathlib import Path

from sweeper.store.records import DriverRecord, StudyRecord


def follow(study: StudyRecord, output_dir: Path) -> None:
    """The script and a local model follow only if they came along: the output folder may have moved alone."""
    before, settings = study.settings["output_dir"], study.settings
    if before == str(output_dir):
        return

    def moved(path: str) -> Path:
        return Path(os.path.normpath(output_dir / os.path.relpath(path, before)))

    settings["output_dir"], workdir = str(output_dir), moved(study.workdir)
    words = (word for argument in settings["command"] or () for word in argument.split())
    names = (name for word in words if word[0] != "/" for name in (word, f"{word.replace('.', '/')}.py"))
    if not settings["command"] or any(os.path.isfile(workdir / name) for name in names):  # noqa: PTH113 - never raises
        study.workdir = str(workdir)
    for model in [settings["model"], *(own["settings"]["model"] for own in study.variants.values())]:
        if model and model["name"].startswith("/") and (moved(model["name"]) / "config.json").exists():
            model["name"] = str(moved(model["name"]))


def works_on_another_copy(driver: DriverRecord, file: Path | None) -> bool:
    """A copy of a store that is in use lists the original's drivers."""
    try:
        return file is not None and driver.store_file is not None and not file.samefile(driver.store_file)
    except OSError:
        return False
