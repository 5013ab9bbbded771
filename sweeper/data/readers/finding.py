"""Finds the files that a path, a glob or a folder stands for, and which of them belong to a split."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from sweeper.data.readers import kinds
from sweeper.data.rows.row import Warn
from sweeper.errors import InputError

# For each of our splits, the names that it may have in a dataset, in order of preference.
SPLIT_NAMES = {"train": ("train",), "eval": ("validation", "eval", "dev", "test"), "test": ("test",)}
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])")
_NOT_DATA = ("readme", "license", "dataset_info", "~$")


def is_saved_dataset(path: Path) -> bool:
    """Returns whether `path` is a folder that `datasets` wrote with `save_to_disk`."""
    if (path / "dataset_dict.json").is_file():
        return True
    return (path / "state.json").is_file() and any(path.glob("*.arrow"))


def files_of(source: str) -> list[Path]:
    """Returns every file whose bytes the source depends on, in a fixed order."""
    path = Path(source)
    if path.is_file():
        return [path]
    candidates = _named_as_data(path) if path.is_dir() else _matching(source)
    files = sorted(file for file in candidates if file.is_file())
    if not files:
        raise InputError(f"{source}: no data files there. Expected one of {', '.join(sorted(kinds.data_suffixes()))}.")
    return files


def _matching(pattern: str) -> list[Path]:
    return [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def _named_as_data(folder: Path) -> list[Path]:
    suffixes = kinds.data_suffixes()
    is_saved = is_saved_dataset(folder)
    paths = []
    for path in folder.rglob("*"):
        has_suffix = path.suffix.lower() in suffixes or (is_saved and path.suffix == ".arrow")
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if has_suffix and not is_hidden and not path.name.lower().startswith(_NOT_DATA):
            paths.append(path)
    return paths


def files_for(source: str, split: str, warn: Warn, held_out: Collection[Path] = ()) -> list[Path]:
    """Returns the files to read for a split, without `held_out`. Of a folder with several splits, it takes that one."""
    files = _without(held_out, files_of(source), split, warn)
    by_split = _by_split_name(files)
    wanted = next((name for name in SPLIT_NAMES[split] if name in by_split), None)
    if len(by_split) == 1 or set(by_split) == {None, wanted}:
        return files
    chosen = by_split[wanted] if wanted else []
    others = _listed([file for file in files if file not in chosen], files)
    if not Path(source).is_dir():
        warn(f"data.{split} matches files that are named for several splits, and all are read: {others}.")
        return files
    if wanted is None:
        raise InputError(f"{source} holds several splits ({others}). Point data.{split} at the files that you mean.")
    warn(f"data.{split} takes only the {wanted} files of {source}, not {others}.")
    return chosen


def _without(held_out: Collection[Path], files: list[Path], split: str, warn: Warn) -> list[Path]:
    skipped = [file for file in files if file.resolve() in held_out]
    if not skipped or len(skipped) == len(files):  # with none left, it is the rows that are found to overlap
        return files
    warn(f"data.{split} leaves out the files of data.eval and data.test: {_listed(skipped, files)}.")
    return [file for file in files if file not in skipped]


def _by_split_name(files: list[Path]) -> dict[str | None, list[Path]]:
    """Groups files by the last split that their paths name, or under None if they name none."""
    root = os.path.commonpath(files)
    by_split: dict[str | None, list[Path]] = {}
    for file in files:
        words = _SPLIT_WORD.findall(str(file.relative_to(root)).lower())
        name = words[-1] if words else None
        if name == "val":
            name = "validation"
        by_split.setdefault(name, []).append(file)
    return by_split


def _listed(some: list[Path], files: list[Path]) -> str:
    """Returns the first names of `some`, from the folder that all `files` are in."""
    root = os.path.commonpath(files)
    names = [str(file.relative_to(root)) for file in some[:5]]
    if len(some) > 5:
        names.append("...")
    return ", ".join(names)
