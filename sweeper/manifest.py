"""A folder's files with their sizes and checksums, by which it is later known to be whole."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path

NAME = "manifest.json"
_MOST_CHECKED_BYTES = 2**30  # of a file. Reading all of a large model's checkpoint would take minutes.


def _entry(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while file.tell() < _MOST_CHECKED_BYTES and (block := file.read(2**20)):
            checksum = zlib.crc32(block, checksum)
    return [path.stat().st_size, checksum]


def text_for(folder: Path, left_out: Collection[str] = ()) -> str:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in (NAME, *left_out))
    return json.dumps({str(path.relative_to(folder)): _entry(path) for path in files})


def damaged_file(folder: Path) -> str | None:
    name = NAME
    try:
        for name, entry in json.loads((folder / NAME).read_bytes()).items():
            if _entry(folder / name) != entry:
                return str(name)
    except (OSError, ValueError):
        return name
    return None
