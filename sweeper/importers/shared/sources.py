"""Turns the path, the files and the split that a config gives to `datasets` into sweeper's sources."""

import re
from pathlib import Path

from sweeper.errors import InputError
from sweeper.importers.config import Config, is_here
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import Source
from sweeper.importers.shared import hub_files
from sweeper.spec.inputs.slices import parts_in, ranges_of

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")

_BUILDERS = ("json", "csv", "parquet", "text", "arrow")  # what `load_dataset` takes in place of a path
_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|arrow|gz)", re.IGNORECASE)
_IS_URL = "is a URL. Download it, and give the file."
_SPLIT_NAME = re.compile(r"(?:^|(?<=\+))\s*([\w.]+)")  # in such as `train[:10%] + train[-10%:]`


def on_hub(
    config: Config, key: str, hub_id: str, split: str, subset: str | None = None, revision: str | None = None
) -> Source:
    """Returns the source for a Hub dataset. An error points at `key`."""
    if not HUB_ID.fullmatch(hub_id):
        raise config.error(key, "must be a Hub id, such as owner/name.")
    source = {"hub": hub_id}
    if subset:
        source["config"] = subset
    if split != "train":
        source["split"] = split
    if revision:
        source["revision"] = revision
    return source


def as_load_dataset(
    draft: Draft, config: Config, key: str, subset: str | None, split: str, is_eval: bool = False
) -> list[Source]:
    """Returns what `load_dataset` reads for the path at `key`, with the `data_files` and `revision` beside it."""
    files = data_files(config, split)
    if files and not config.has(key):
        return in_files(draft, config, "data_files", [config.path(file) for file in files], split)
    written = config.required(key, "a file, a folder or a Hub id. Or give --data")
    if not files or "://" in written:
        return [at_path(draft, config, key, written, subset, split, is_eval, revision=config.text("revision"))]
    if config.path(written).is_file():
        draft.lose(config, "data_files", f"{key} is a file, so only that is read.")
        return in_files(draft, config, key, [config.path(written)], split)
    return in_files(draft, config, key, _paths_of_data_files(draft, config, written, files), split)


def at_path(
    draft: Draft,
    config: Config,
    key: str,
    written: str,
    subset: str | None,
    split: str,
    is_eval: bool,
    revision: str | None = None,
) -> Source:
    """Returns a split of the Hub id, the folder or the file that is `written`. A message points at `key`."""
    if "://" in written:
        raise config.error(key, _IS_URL)
    if is_on_hub(config, written):
        return on_hub(config, key, written, split, subset, revision)
    path = config.path(written)
    if path.is_dir() and not _is_one_saved_split(path):
        return _in_folder(path, subset, split, is_eval)
    return in_files(draft, config, key, [path], split)[0]


def is_on_hub(config: Config, written: str) -> bool:
    return is_hub_id(written) and not is_here(config.path(written))


def is_hub_id(written: str) -> bool:
    return bool(HUB_ID.fullmatch(written)) and not _FILE.fullmatch(written)


def data_files(config: Config, split: str) -> list[str]:
    """Returns the `data_files` of a split, as they are written."""
    files = _files_of_split(config, split)
    if any("://" in file for file in files):
        raise config.error("data_files", _IS_URL)
    return files


def _files_of_split(config: Config, split: str) -> list[str]:
    if not isinstance(config.raw("data_files"), dict):
        return config.names("data_files")
    split_name = split.partition("[")[0]
    files = config.section("data_files").names(split_name)
    if not files:
        raise config.error("data_files", f"has no files for the split {split}. Add them.")
    return files


def _paths_of_data_files(draft: Draft, config: Config, written: str, files: list[str]) -> list[Path]:
    """Looks for each file in the dataset's folder, and then where the config's other paths start."""
    if written not in _BUILDERS and is_on_hub(config, written):
        return hub_files.fetch(draft, config, written, files)
    folder = config.path(written)
    paths = []
    for file in files:
        if is_here(folder / file):
            paths.append(folder / file)
        else:
            paths.append(config.path(file))
    return paths


def _in_folder(folder: Path, subset: str | None, split: str, is_eval: bool) -> Source:
    # Given the bare folder, data.eval would choose a split by itself.
    if split == "train" and not subset and not is_eval:
        return str(folder)
    source = {"hub": str(folder), "split": split}
    if subset:
        source["config"] = subset
    return source


def is_saved(folder: Path) -> bool:
    """Returns whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or _is_one_saved_split(folder)


def _is_one_saved_split(folder: Path) -> bool:
    return (folder / "state.json").is_file()


def note_missing(draft: Draft, config: Config, key: str, path: Path) -> None:
    draft.assume(f"{config.label(key)}: {path} is not here. Put it there, or fix the spec.")


def in_files(draft: Draft, config: Config, key: str, paths: list[Path], split: str) -> list[Source]:
    """Returns the sources for a slice of these files' rows. Files hold one split, whatever the config calls it."""
    for path in paths:
        if not is_here(path):
            note_missing(draft, config, key, path)
    if len(set(_SPLIT_NAME.findall(split))) > 1:
        raise config.error(key, f"names files, which hold one split, but {split} takes several.")
    split = _SPLIT_NAME.sub("train", split)
    if split == "train":
        return [str(path) for path in paths]
    if len(paths) == 1:
        _ranges(config, key, split, size=100)  # A mistyped slice is refused now, while its line is known.
        return [{"hub": str(paths[0]), "split": split}]
    return _across_files(draft, config, key, paths, split)


def _across_files(draft: Draft, config: Config, key: str, paths: list[Path], split: str) -> list[Source]:
    """Gives each file its own part of the slice, since `datasets` slices the files as one."""
    sizes = {}
    for path in paths:
        size = draft.data.sliceable_rows(str(path))
        if size is None:
            raise config.error(key, f"takes {split} of several files, so their rows must be counted. Put {path} here.")
        sizes[path] = size
    total = sum(sizes.values())
    sources: list[Source] = []
    for wanted in _ranges(config, key, split, total):
        for path, part in parts_in(wanted, sizes):
            sources.append({"hub": str(path), "split": f"train[{part.start}:{part.stop}]"})
    if not sources:
        raise config.error(key, f"has {total:,} rows, of which {split} takes none.")
    return sources


def _ranges(config: Config, key: str, split: str, size: int) -> list[range]:
    try:
        return [rows for _, rows in ranges_of(split, {"train": size})]
    except InputError as error:
        raise config.error(key, f"cannot be read. {error}") from None
