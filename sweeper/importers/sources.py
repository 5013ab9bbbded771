"""Where a config's rows are: the path, the files and the split that it gives to `datasets`, as sweeper's sources."""

import re
from pathlib import Path

from sweeper.errors import InputError
from sweeper.importers.config import Config, is_here
from sweeper.importers.conversion import Conversion, Source
from sweeper.importers.training import HUB_ID
from sweeper.spec.slices import parts_in, ranges_of

_BUILDERS = ("json", "csv", "parquet", "text", "arrow")  # what `load_dataset` takes in place of a path
_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|arrow|gz)", re.IGNORECASE)
_SPLIT_NAME = re.compile(r"(?:^|(?<=\+))\s*([\w.]+)")  # in such as `train[:10%] + train[-10%:]`


def on_hub(config: Config, name: str, hub: str, /, **more: str) -> Source:
    if not HUB_ID.fullmatch(hub):
        raise config.error(name, "must be a Hub id, such as owner/name.")
    return {"hub": hub} | {key: value for key, value in more.items() if value and (key, value) != ("split", "train")}


def loaded(out: Conversion, config: Config, name: str, subset: str, split: str, is_eval: bool = False) -> list[Source]:
    """Returns what `datasets` reads for the path at `name`, with the `data_files` and `revision` beside it."""
    written = config.required(name, "a file, a folder or a Hub id")
    revision = config.text("revision")
    files = _data_files(config, split)
    if any("://" in place for place in (written, *files)):
        raise config.error("data_files" if files else name, "is a URL. Download it, and give the file.")
    path = config.path(written)
    is_builder = written in _BUILDERS and bool(files)
    if not is_builder and not is_here(path) and HUB_ID.fullmatch(written) and not _FILE.fullmatch(written):
        if not files:
            return [on_hub(config, name, written, config=subset, split=split, revision=revision)]
        if not all(is_here(config.path(file)) for file in files):
            raise config.error("data_files", "picks files of a Hub dataset. Download them, and give their paths.")
    if path.is_dir() and not files and not _is_one_saved_split(path):
        if split == "train" and not subset and not is_eval:
            return [str(path)]
        # Given the bare folder, data.eval would choose a split by itself.
        return [{"hub": str(path), "split": split} | ({"config": subset} if subset else {})]
    paths = [path / file if is_here(path / file) else config.path(file) for file in files] or [path]
    return in_files(out, config, name, paths, split)


def _data_files(config: Config, split: str) -> list[str]:
    if not isinstance(config.raw("data_files"), dict):
        return config.names("data_files")
    files = config.section("data_files").names(split.partition("[")[0])
    if not files:
        raise config.error("data_files", f"has no files for the split {split}. Add them.")
    return files


def is_saved(folder: Path) -> bool:
    """Returns whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or _is_one_saved_split(folder)


def _is_one_saved_split(folder: Path) -> bool:
    return (folder / "state.json").is_file()


def in_files(out: Conversion, config: Config, name: str, paths: list[Path], split: str) -> list[Source]:
    """Returns the sources for a slice of these files' rows. Files hold one split, whatever the config calls it."""
    for path in paths:
        if not is_here(path):
            out.assumed.append(f"{config.label(name)}: {path} is not here. Put it there, or mend the spec.")
    if len(set(_SPLIT_NAME.findall(split))) > 1:
        raise config.error(name, f"names files, which hold one split, but {split} takes several.")
    split = _SPLIT_NAME.sub("train", split)
    if split == "train":
        return [str(path) for path in paths]
    if len(paths) == 1:
        _ranges(config, name, split, 100)  # A mistyped slice is refused now, while its line is known.
        return [{"hub": str(paths[0]), "split": split}]
    return _across_files(out, config, name, paths, split)


def _across_files(out: Conversion, config: Config, name: str, paths: list[Path], split: str) -> list[Source]:
    """`datasets` slices the files as one, so each gets its own part of that slice."""
    sizes = {}
    for path in paths:
        size = out.given.size_of(str(path))
        if size is None:
            raise config.error(name, f"takes {split} of several files, so their rows must be counted. Put {path} here.")
        sizes[path] = size
    total = sum(sizes.values())
    sources: list[Source] = []
    for wanted in _ranges(config, name, split, total):
        for path, part in parts_in(wanted, sizes):
            sources.append({"hub": str(path), "split": f"train[{part.start}:{part.stop}]"})
    if not sources:
        raise config.error(name, f"has {total:,} rows, of which {split} takes none.")
    return sources


def _ranges(config: Config, name: str, split: str, size: int) -> list[range]:
    try:
        return [rows for _, rows in ranges_of(split, {"train": size})]
    except InputError as error:
        raise config.error(name, f"cannot be read. {error}") from None
