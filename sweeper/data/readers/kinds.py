"""Lists the kinds of data file, and reads a file as the first kind that it matches.

To add a kind, write a module with a function that tells it and one that yields its `Row`s, and name them in `KINDS`.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sweeper.data.readers import arrow, decoding, fasttext, json_files, plain_text, tables, workbooks
from sweeper.data.readers.data_file import DataFile
from sweeper.data.rows.row import Row
from sweeper.errors import InputError


@dataclass(frozen=True)
class FileKind:
    matches: Callable[[DataFile], bool]
    read: Callable[[DataFile], Iterator[Row]]
    suffixes: tuple[str, ...] = ()  # a folder's files with these are taken for data


# The content counts before the name. Binary kinds come first: `DataFile.head` refuses a file that is not text.
KINDS = [
    FileKind(arrow.is_parquet, arrow.read_parquet, (".parquet",)),
    FileKind(workbooks.is_workbook, workbooks.read_workbook, (".xlsx",)),
    FileKind(json_files.looks_like_json, json_files.read_json),
    FileKind(fasttext.is_fasttext, fasttext.read_fasttext),
    FileKind(tables.is_table, tables.read_table, tables.SUFFIXES),
    FileKind(json_files.is_named_json, json_files.read_json, json_files.SUFFIXES),
    FileKind(lambda file: True, plain_text.read_lines, (".txt",)),
]


def data_suffixes() -> set[str]:
    suffixes = {".gz"}  # any kind may be compressed
    for kind in KINDS:
        suffixes.update(kind.suffixes)
    return suffixes


def read_file(file: DataFile) -> Iterator[Row]:
    try:
        kind = next(kind for kind in KINDS if kind.matches(file))
        yield from kind.read(file)
    except UnicodeError:
        raise decoding.undecodable(file.path, file.encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file.path}: cannot be read: {error}.") from None
