"""A project that was moved or copied goes on with its own files: each stored path leads to what came along."""

import contextlib
import filecmp
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sweeper.spec.settings import SPLITS, Spec
from sweeper.spec.space import Search
from sweeper.store.places import counterpart
from sweeper.store.records import StudyRecord

_INPUTS = {"model": ("name", "adapter"), "data": SPLITS}
_LARGEST_COMPARED = 2**20  # bytes


def follow(study: StudyRecord, output_dir: Path) -> None:
    """Points the study's paths to where its output folder now is.

    What did not come along is used where it was: the output folder may have moved alone.
    """
    settings = study.settings
    before = settings["output_dir"]
    if before == str(output_dir):
        return
    study.homes.setdefault(before, study.workdir)
    workdir = counterpart(study.workdir, before, output_dir)
    if _came_along(study, workdir):
        study.workdir = str(workdir)
    settings["output_dir"] = str(output_dir)
    study.homes.setdefault(str(output_dir), study.workdir)
    _relocate_settings(study)


def _relocate_settings(study: StudyRecord) -> None:
    settings = study.settings
    for sections in (settings, *(variant.settings for variant in study.searched_variants.values())):
        for section, names in _INPUTS.items():
            if sections[section]:
                sections[section] |= {name: relocated(study, sections[section][name]) for name in names}
    for measure in settings["metrics"].values():
        measure |= {name: relocated(study, measure[name]) for name in ("scorer", "data")}
    for name in ("sampler", "pruner"):
        settings["sweep"][name] = relocated(study, settings["sweep"][name])


def relocated(study: StudyRecord, value: Any) -> Any:
    """Returns a setting's value, in which each path, glob or `file.py:name` leads to what came along with the study."""
    if not study.homes:
        return value
    here = Path(study.settings["output_dir"])

    def relocate(text: str) -> str:
        path = re.sub(r"(?<=\.py):[\w.]+$", "", text)
        home = min([str(here), *study.homes], key=lambda home: _distance(path, home))
        if os.path.commonpath([path, home]) == "/":  # it was no part of the project
            return text
        moved = str(counterpart(path, home, here))
        if os.path.exists(moved) or any(glob.iglob(moved, recursive=True)):  # noqa: PTH110, PTH207 - never raise
            return moved + text.removeprefix(path)
        return text

    return _with_paths(value, relocate)


def own_command(study: StudyRecord, command: list[str]) -> list[str]:
    """Returns the command to run here. A path into an earlier place of the project leads to the same place in this one.

    That holds also where nothing is there yet, since the script may write to it. Only the program itself must exist.
    """

    def relocate(path: str) -> str:
        workdirs = [workdir for workdir in (study.workdir, *study.homes.values()) if Path(path).is_relative_to(workdir)]
        if not workdirs:
            return str(relocated(study, path))
        innermost = max(workdirs, key=len)
        if innermost == study.workdir:
            return path
        moved = str(study.workdir / Path(path).relative_to(innermost))
        return f"{moved}/" if path.endswith("/") else moved

    arguments = []
    for argument in command[1:]:
        option, value = re.findall(r"(?s)^([\w.+-]+=)?(.*)", argument)[0]
        arguments.append(option + _with_paths(value, relocate))
    return [relocated(study, command[0]), *arguments]


def with_stored_choices(spec: Spec, study: StudyRecord) -> Spec:
    """Returns the spec with each searched model or data file under its first path, so that it keeps its trials."""
    search = spec.model_dump(mode="json", include={"search"})["search"]
    stored = _paths_in([study.settings["search"], [json.loads(variant.key) for variant in study.variants]])
    first_names = {relocated(study, path): path for path in stored - _paths_in(search)}
    if not spec.kind.knows_training or not first_names.keys() & _paths_in(search):
        return spec

    def rename(path: str) -> str:
        return first_names.get(path, path)

    return spec.with_settings(
        {
            "search": TypeAdapter(Search).validate_python(_with_paths(search, rename)),
            "sweep.start_from": _with_paths(spec.sweep.start_from, rename),
        }
    )


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Returns `value` with every absolute path in it changed."""
    if isinstance(value, list):
        return [_with_paths(item, change) for item in value]
    if isinstance(value, dict):
        return {name: _with_paths(item, change) for name, item in value.items()}
    if isinstance(value, str) and value.startswith("/"):
        return change(value)
    return value


def _paths_in(value: Any) -> set[str]:
    paths = set()

    def note(path: str) -> str:
        paths.add(path)
        return path

    _with_paths(value, note)
    return paths


def _distance(path: str, folder: str) -> tuple[int, int]:
    steps = Path(os.path.relpath(path, folder)).parts
    return steps.count(".."), len(steps)


def _came_along(study: StudyRecord, workdir: Path) -> bool:
    """Tells whether `workdir` is the stored one, moved or copied: it has the study's code, or an equal file."""
    before = Path(study.workdir)
    with contextlib.suppress(OSError):
        if not before.is_dir():
            return workdir.is_dir()
        if any(os.path.isfile(workdir / name) for name in _code_files(study.settings)):  # noqa: PTH113 - never raises
            return True
        for file in workdir.glob("[!.]*"):
            twin = before / file.name
            if twin.is_file() and 0 < twin.stat().st_size <= _LARGEST_COMPARED and filecmp.cmp(file, twin):
                return True
    return False


def _code_files(settings: dict[str, Any]) -> Iterator[str]:
    """Yields the files, relative to the working folder, that the command, the scorers and the classes may be in."""
    for word in _words_that_may_name_code(settings):
        if word[:1].isalnum() or word.startswith(("./", "../", "_")):
            module = word.replace(".", "/").lstrip("/")
            yield from (word, f"{module}.py", f"{module}/__init__.py", f"{module}/__main__.py")


def _words_that_may_name_code(settings: dict[str, Any]) -> Iterator[str]:
    for argument in settings["command"] or ():
        yield from argument.split()
    for measure in settings["metrics"].values():
        if measure["scorer"]:
            yield measure["scorer"].rpartition(":")[0]
    for name in ("sampler", "pruner"):
        setting = settings["sweep"][name]
        if isinstance(setting, dict):
            yield re.sub(r"[:.]\w+$", "", setting["class"])
