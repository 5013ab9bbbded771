"""Reads Parquet files and `datasets` tables as rows, without what Arrow added to make them alike."""

from collections.abc import Iterable, Iterator
from typing import Any

from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.decoding import open_bytes
from sweeper.data.readers.json_scanner import parse_json
from sweeper.data.rows.row import Row
from sweeper.errors import InputError
from sweeper.spec.inputs.cells import class_names, from_arrow, with_class_names

_BATCH_ROWS = 256


def is_parquet(file: DataFile) -> bool:
    return file.magic == b"PAR1"


def read_parquet(file: DataFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(file.path) as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(table.iter_batches(_BATCH_ROWS), str(file.path), _class_names_in(table.schema_arrow))
    except pyarrow.ArrowException as error:
        raise InputError(f"{file.path}: not a whole Parquet file: {error}") from None


def _class_names_in(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each column's classes, which `datasets` keeps in a Parquet file's metadata."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return class_names(datasets.Features.from_arrow_schema(schema))


def read_dataset(dataset: Any, name: str) -> Iterator[Row]:
    yield from _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name, class_names(dataset.features))


def _rows(batches: Iterable[Any], source: str, names_by_column: dict[str, list[str]]) -> Iterator[Row]:
    for number, fields in enumerate(_fields_in(batches), start=1):
        place = f"{source}, row {number}"
        yield Row(place, with_class_names(fields, names_by_column, place))


def _fields_in(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        types = {field.name: field.type for field in batch.schema}
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            yield {name: from_arrow(value, types[name], parse_json) for name, value in row.items()}
