"""Reads a source as rows, whether it is a file, a glob, a folder, a saved dataset or one on the Hub."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers import arrow, finding
from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.empty_rows import EmptyRow
from sweeper.data.readers.finding import is_saved_dataset
from sweeper.data.readers.kinds import read_file
from sweeper.data.rows.row import Recognises, Row, Warn
from sweeper.errors import InputError, redact
from sweeper.spec.inputs.slices import parts_in, ranges_of
from sweeper.spec.settings import Data, HubSource


def name_of(source: str | HubSource) -> str:
    """Returns a source's path, glob or name on the Hub."""
    return source.hub if isinstance(source, HubSource) else source


def read_source(
    source: str | HubSource,
    purpose: str,
    recognises: Recognises | None,
    encoding: str = "auto",
    warn: Warn = lambda line: None,
    held_out: Collection[Path] = (),
) -> Iterator[Iterator[Row]]:
    """Yields one run of rows for each file, since each may have its own columns.

    `purpose` is the split that the rows are for. A glob or a folder skips the files in `held_out`. Without
    `recognises`, tables have no header.
    """
    if isinstance(source, HubSource) and is_sliced_here(source.hub):
        yield from _read_slice(source, recognises, encoding, warn)
    elif isinstance(source, HubSource):
        yield arrow.read_dataset(_load_from_hub(source), f"{source.hub} ({source.split})")
    elif is_saved_dataset(Path(source)):
        yield arrow.read_dataset(_load_from_disk(source, purpose), source)
    else:
        for path in finding.files_for(source, purpose, warn, held_out):
            yield read_file(DataFile(path, recognises, encoding, warn))


def held_out_files(data: Data, split: str) -> set[Path]:
    """Returns the files that `split` must not take in, since `eval` or `test` names them."""
    if split != "train" or data.overlap == "keep":
        return set()
    held_out: set[Path] = set()
    for name in ("eval", "test"):
        for source in data.sources(name):
            if isinstance(source, str) and not is_saved_dataset(Path(source)):
                files = finding.files_for(source, name, warn=lambda line: None)
                held_out.update(file.resolve() for file in files)
    return held_out


def is_sliced_here(hub: str) -> bool:
    """Returns whether `hub` is a file, a glob or a saved dataset, none of which `load_dataset` takes."""
    path = Path(hub)
    return path.is_absolute() and (not path.is_dir() or is_saved_dataset(path))


def size_of(source: str, recognises: Recognises) -> int:
    """Returns how many rows `datasets` would count in a file or a glob."""
    return sum(_sizes(source, recognises, "auto").values())


def _sizes(source: str, recognises: Recognises | None, encoding: str) -> dict[Path, int]:
    """Returns each file's number of rows, with the files in the order in which `datasets` joins them."""
    sizes = {}
    for path in sorted(finding.files_of(source), key=str):
        rows = read_file(DataFile(path, recognises, encoding, with_empty=True))
        sizes[path] = sum(1 for _ in rows)
    return sizes


def _read_slice(source: HubSource, recognises: Recognises | None, encoding: str, warn: Warn) -> Iterator[Iterator[Row]]:
    """Yields the rows of a local source that a split such as `train[:10%]` takes, as `datasets` counts them."""
    if source.config or source.revision:
        raise InputError(f"{source.hub} is on this machine, and has no config or revision. Give only its split.")
    if is_saved_dataset(Path(source.hub)):
        yield arrow.read_dataset(_saved_slice(source), f"{source.hub} ({source.split})")
        return
    sizes = _sizes(source.hub, recognises, encoding)
    for _, wanted in _ranges(source, {"train": sum(sizes.values())}):
        for path, part in parts_in(wanted, sizes):
            rows = read_file(DataFile(path, recognises, encoding, warn, with_empty=True))
            taken = itertools.islice(rows, part.start, part.stop)
            yield (row for row in taken if not isinstance(row, EmptyRow))


def _saved_slice(source: HubSource) -> Any:
    import datasets

    splits = datasets.load_from_disk(source.hub)
    if not isinstance(splits, datasets.DatasetDict):
        splits = {"train": splits}
    parts = _ranges(source, {name: len(rows) for name, rows in splits.items()})
    return datasets.concatenate_datasets([splits[name].select(wanted or []) for name, wanted in parts])


def _ranges(source: HubSource, sizes: dict[str, int]) -> list[tuple[str, range]]:
    try:
        return ranges_of(source.split, sizes)
    except InputError as error:
        raise InputError(f"{source.hub}: {error}") from None


def _load_from_disk(folder: str, purpose: str) -> Any:
    import datasets

    loaded = datasets.load_from_disk(folder)
    if not isinstance(loaded, datasets.DatasetDict):
        return loaded
    for name in finding.SPLIT_NAMES[purpose]:
        if name in loaded:
            return loaded[name]
    raise InputError(f"{folder} has the splits {', '.join(loaded)}. Point data.{purpose} at one split's folder.")


def _load_from_hub(source: HubSource) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except Exception as error:  # datasets has no common base for its many errors
        raise InputError(redact(f"Cannot load the dataset {source.hub} ({source.split}): {error}")) from None
