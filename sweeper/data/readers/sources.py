"""A file, glob, folder or Hub dataset to rows. The content decides how a file is read, not its extension."""

import glob
import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sweeper import charsets
from sweeper.data.readers import arrow, decoding, empty_rows, json_files, tables, workbooks
from sweeper.data.rows.row import Recognises, Row, Warn
from sweeper.errors import InputError, redact
from sweeper.spec.settings import Data, HubSource
from sweeper.spec.slices import parts_in, ranges_of

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".gz"}
_NOT_DATA = ("readme", "license", "dataset_info", "~$")
_SPLIT_NAMES = {"train": ("train",), "eval": ("validation", "eval", "dev", "test"), "test": ("test",)}
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])")


def files_of(source: str) -> list[Path]:
    """Every file whose bytes the source depends on, in a fixed order."""
    path = Path(source)
    if path.is_file():
        return [path]
    if path.is_dir():
        saved = _is_saved_dataset(path)
        found = [
            file
            for file in path.rglob("*")
            if (file.suffix.lower() in _DATA_SUFFIXES or (saved and file.suffix == ".arrow"))
            and not file.name.lower().startswith(_NOT_DATA)
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
    else:
        found = [Path(name) for name in glob.glob(source, recursive=True)]  # noqa: PTH207
    if files := sorted(file for file in found if file.is_file()):
        return files
    raise InputError(f"{source}: no data files there. Expected one of {', '.join(sorted(_DATA_SUFFIXES))}.")


def read_source(
    source: str | HubSource,
    purpose: str,
    recognises: Recognises,
    encoding: str = "auto",
    warn: Warn = lambda line: None,
    held_out: Collection[Path] = (),
) -> Iterator[Iterator[Row]]:
    """One run of rows for each file, since each may have its own columns. A glob or a folder skips `held_out`."""
    if isinstance(source, HubSource) and is_sliced_here(source.hub):
        yield from _read_slice(source, recognises, encoding, warn)
    elif isinstance(source, HubSource):
        yield arrow.read_dataset(_load_from_hub(source), f"{source.hub} ({source.split})")
    elif _is_saved_dataset(Path(source)):
        yield arrow.read_dataset(_load_from_disk(source, purpose), source)
    else:
        for path in _files_for(source, purpose, warn, held_out):
            yield read_file(path, recognises, encoding, warn)


def is_sliced_here(hub: str) -> bool:
    """Returns whether `hub` is a file, a glob or a saved dataset, none of which `load_dataset` takes."""
    path = Path(hub)
    return path.is_absolute() and (not path.is_dir() or _is_saved_dataset(path))


def size_of(source: str, recognises: Recognises) -> int:
    """Returns how many rows `datasets` would count in a file or a glob."""
    return sum(_sizes(source, recognises, "auto").values())


def _sizes(source: str, recognises: Recognises, encoding: str) -> dict[Path, int]:
    """Returns each file's number of rows, with the files in the order in which `datasets` joins them."""
    sizes = {}
    for path in sorted(files_of(source), key=str):
        sizes[path] = sum(1 for _ in read_file(path, recognises, encoding, with_empty=True))
    return sizes


def _read_slice(source: HubSource, recognises: Recognises, encoding: str, warn: Warn) -> Iterator[Iterator[Row]]:
    if source.config or source.revision:
        raise InputError(f"{source.hub} is on this machine, and has no config or revision. Give only its split.")
    if _is_saved_dataset(Path(source.hub)):
        yield arrow.read_dataset(_saved_slice(source), f"{source.hub} ({source.split})")
        return
    sizes = _sizes(source.hub, recognises, encoding)
    for _, wanted in _ranges(source, {"train": sum(sizes.values())}):
        for path, part in parts_in(wanted, sizes):
            rows = read_file(path, recognises, encoding, warn, with_empty=True)
            taken = itertools.islice(rows, part.start, part.stop)
            yield (row for row in taken if not isinstance(row, empty_rows.EmptyRow))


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


def held_out_files(data: Data, split: str) -> set[Path]:
    """The files that `split` must not take in, since `eval` or `test` names them."""
    if split != "train" or data.overlap == "keep":
        return set()
    return {
        file.resolve()
        for name in ("eval", "test")
        for source in data.sources(name)
        if isinstance(source, str) and not _is_saved_dataset(Path(source))
        for file in _files_for(source, name, lambda line: None)
    }


def _files_for(source: str, purpose: str, warn: Warn, held_out: Collection[Path] = ()) -> list[Path]:
    """Of a folder that holds several splits, the one that is asked for."""
    files = files_of(source)
    skipped = [file for file in files if file.resolve() in held_out]
    if 0 < len(skipped) < len(files):  # with none left, it is the rows that are found to overlap
        warn(f"data.{purpose} leaves out the files of data.eval and data.test: {_listed(skipped, files)}.")
        files = [file for file in files if file not in skipped]
    root, splits = os.path.commonpath(files), dict[str | None, list[Path]]()
    for file in files:
        words = _SPLIT_WORD.findall(str(file.relative_to(root)).lower())
        name = {"val": "validation"}.get(words[-1], words[-1]) if words else None
        splits.setdefault(name, []).append(file)
    wanted = next((name for name in _SPLIT_NAMES[purpose] if name in splits), None)
    if len(splits) == 1 or set(splits) == {None, wanted}:
        return files
    others = [file for file in files if wanted is None or file not in splits[wanted]]
    shown = _listed(others, files)
    if not Path(source).is_dir():
        warn(f"data.{purpose} matches files that are named for several splits, and all are read: {shown}.")
        return files
    if wanted is None:
        raise InputError(f"{source} holds several splits ({shown}). Point data.{purpose} at the files that you mean.")
    warn(f"data.{purpose} takes only the {wanted} files of {source}, not {shown}.")
    return splits[wanted]


def _listed(some: list[Path], files: list[Path]) -> str:
    root = os.path.commonpath(files)
    return ", ".join(str(file.relative_to(root)) for file in some[:5]) + ", ..." * (len(some) > 5)


def read_file(
    path: Path,
    recognises: Recognises,
    encoding: str = "auto",
    warn: Warn = lambda line: None,
    with_empty: bool = False,
) -> Iterator[Row]:
    """`with_empty` adds an `EmptyRow` wherever `datasets` has a row with nothing in it."""
    try:
        with decoding.open_bytes(path) as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from arrow.read_parquet(path)
        elif magic == b"PK\x03\x04":
            yield from workbooks.read_workbook(path, recognises)
        elif magic == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path}: an old or password-protected Excel file. Save it as plain xlsx or CSV.")
        else:
            if encoding == "auto":
                encoding = _detected(path, warn)
            yield from _text_rows(path, recognises, encoding, warn, with_empty)
    except UnicodeError:
        raise decoding.undecodable(path, encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}.") from None


def _detected(path: Path, warn: Warn) -> str:
    encoding = decoding.detect_encoding(path)
    if not encoding.startswith("utf"):
        decoding.refuse_damaged_utf8(path)
    if encoding != "utf-8":
        notice = charsets.notice(path, encoding, decoding.lines(path, encoding, "replace"))
        warn(f"{notice}\n  If that is garbled, set data.encoding.")
    return encoding


def _text_rows(path: Path, recognises: Recognises, encoding: str, warn: Warn, with_empty: bool) -> Iterator[Row]:
    with decoding.open_text(path, encoding, "replace") as file:
        head = file.read(4096).removeprefix("\ufeff")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if "\0" in head:
        raise InputError(f"{path}: not text, Parquet or xlsx: it holds a NUL byte. Save it as JSONL or CSV.")
    if head.startswith("version https://git-lfs"):
        raise InputError(f"{path}: a Git LFS pointer, not the data. Run git lfs pull.")
    if json_files.looks_like_json(head):
        return json_files.read_json(path, encoding, recognises, warn)
    delimiter, has_header = tables.find_delimiter(path, encoding, recognises)
    if suffix in (".csv", ".tsv") or (has_header and tables.is_table(path, encoding, delimiter, recognises)):
        rows = tables.read_delimited(path, encoding, delimiter, recognises)
        return empty_rows.in_table(rows, path, encoding, delimiter) if with_empty else rows
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_files.read_json(path, encoding, recognises, warn)
    return _plain_text_rows(path, encoding, with_empty)


def _plain_text_rows(path: Path, encoding: str, with_empty: bool) -> Iterator[Row]:
    for number, line in enumerate(decoding.lines(path, encoding), start=1):
        if line.strip():
            yield Row(f"{path}:{number}", {"text": line.rstrip("\n")})
        elif with_empty:
            yield empty_rows.EmptyRow(f"{path}:{number}", {})


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def _load_from_disk(folder: str, purpose: str) -> Any:
    import datasets

    loaded = datasets.load_from_disk(folder)
    if not isinstance(loaded, datasets.DatasetDict):
        return loaded
    for name in _SPLIT_NAMES[purpose]:
        if name in loaded:
            return loaded[name]
    raise InputError(f"{folder} has the splits {', '.join(loaded)}. Point data.{purpose} at one split's folder.")


def _load_from_hub(source: HubSource) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except Exception as error:  # datasets has no common base for its many errors
        raise InputError(redact(f"Cannot load the dataset {source.hub} ({source.split}): {error}")) from None
