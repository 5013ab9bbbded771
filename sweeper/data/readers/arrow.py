"""Parquet files and `datasets` tables to rows, without what Arrow added to make them alike."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.data.readers.decoding import open_bytes
from sweeper.data.readers.json_files import parse_json
from sweeper.data.rows.row import Row
from sweeper.errors import InputError
from sweeper.spec.cells import from_arrow


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
            for number, fields in enumerate((row for batch in batches for row in _rows(batch)), start=1):
                yield Row(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole Parquet file: {error}") from None


def read_dataset(dataset: Any, name: str) -> Iterator[Row]:
    # Class labels become their names: a language model should learn "positive", not 1.
    labels = {column: feature for column, feature in dataset.features.items() if hasattr(feature, "int2str")}
    rows = (row for batch in dataset.with_format("arrow").iter(256) for row in _rows(batch))
    for number, fields in enumerate(rows, start=1):
        for column, feature in labels.items():
            known = fields[column] is not None and fields[column] >= 0
            fields[column] = feature.int2str(fields[column]) if known else None
        yield Row(f"{name}, row {number}", fields)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    kinds = {field.name: field.type for field in batch.schema}
    for row in batch.to_pylist(maps_as_pydicts="lossy"):
        yield {name: from_arrow(value, kinds[name], parse_json) for name, value in row.items()}
