"""A file, glob, folder or Hub dataset to rows. The content decides how a file is read, not its extension."""

import glob
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data import decoding, json_files, tables
from sweeper.data.rows import Recognises, Row
from sweeper.errors import InputError, redact
from sweeper.spec.settings import HubSource

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".gz"}
_NOT_DATA = ("readme", "license", "dataset_info", "~$")
_SPLIT_NAMES = {"train": ("train",), "eval": ("validation", "eval", "dev", "test"), "test": ("test",)}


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


def read_source(source: str | HubSource, purpose: str, recognises: Recognises) -> Iterator[Iterator[Row]]:
    """One run of rows for each file, since each may have its own columns."""
    if isinstance(source, HubSource):
        yield _dataset_rows(_load_from_hub(source), f"{source.hub} ({source.split})")
    elif _is_saved_dataset(Path(source)):
        yield _dataset_rows(_load_from_disk(source, purpose), source)
    else:
        for path in files_of(source):
            yield read_file(path, recognises)


def read_file(path: Path, recognises: Recognises) -> Iterator[Row]:
    try:
        with decoding.open_bytes(path) as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet_rows(path)
        elif magic == b"PK\x03\x04":
            yield from tables.read_workbook(path, recognises)
        elif magic == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path}: an old or password-protected Excel file. Save it as plain xlsx or CSV.")
        else:
            yield from _text_rows(path, recognises)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}.") from None


def _text_rows(path: Path, recognises: Recognises) -> Iterator[Row]:
    encoding = decoding.detect_encoding(path)
    with decoding.open_text(path, encoding) as file:
        head = file.read(4096)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if head.startswith("version https://git-lfs"):
        raise InputError(f"{path}: a Git LFS pointer, not the data. Run git lfs pull.")
    if json_files.looks_like_json(head):
        return json_files.read_json(path, encoding)
    delimiter, has_header = tables.find_delimiter(path, encoding, recognises)
    if has_header or suffix in (".csv", ".tsv"):
        return tables.read_delimited(path, encoding, delimiter, recognises)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_files.read_json(path, encoding)
    numbered = enumerate(decoding.lines(path, encoding), start=1)
    return (Row(f"{path}:{number}", {"text": line.rstrip("\n")}) for number, line in numbered if line.strip())


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with decoding.open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole Parquet file: {error}") from None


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


def _dataset_rows(dataset: Any, name: str) -> Iterator[Row]:
    # Class labels become their names: a language model should learn "positive", not 1.
    labels = {column: feature for column, feature in dataset.features.items() if hasattr(feature, "int2str")}
    for number, fields in enumerate(dataset.with_format(None), start=1):
        for column, feature in labels.items():
            known = fields[column] is not None and fields[column] >= 0
            fields[column] = feature.int2str(fields[column]) if known else None
        yield Row(f"{name}, row {number}", fields)
