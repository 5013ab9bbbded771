"""Reads Parquet files and `datasets` tables as rows, without what Arrow added to make them alike."""

from collections.abc import Iterable, Iterator
from typing import Any

from sweeper.data.readers.data_file import DataFile
from sweeper.data.readers.decoding import open_bytes
from sweeper.data.readers.json_scanner import parse_json
from sweeper.data.rows.row import Row
from sweeper.errors import InputError
from sweeper.spec.inputs.cells import from_arrow

_BATCH_ROWS = 256


def is_parquet(file: DataFile) -> bool:
    return file.magic == b"PAR1"


def read_parquet(file: DataFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(file.path) as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for number, fields in enumerate(_fields_in(table.iter_batches(_BATCH_ROWS)), start=1):
                yield Row(f"{file.path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise InputError(f"{file.path}: not a whole Parquet file: {error}") from None


def read_dataset(dataset: Any, name: str) -> Iterator[Row]:
    """Yields a dataset's rows. Class labels become their names: a language model should learn "positive", not 1."""
    class_labels = {column: feature for column, feature in dataset.features.items() if hasattr(feature, "int2str")}
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    for number, fields in enumerate(_fields_in(batches), start=1):
        for column, feature in class_labels.items():
            label = fields[column]
            if label is None or label < 0:  # a test set hides its labels as -1
                fields[column] = None
            else:
                fields[column] = feature.int2str(label)
        yield Row(f"{name}, row {number}", fields)


def _fields_in(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        types = {field.name: field.type for field in batch.schema}
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            yield {name: from_arrow(value, types[name], parse_json) for name, value in row.items()}
