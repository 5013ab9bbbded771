"""Lists a folder's files with their sizes and checksums, so that the folder can later be checked for damage."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path

NAME = "manifest.json"
_MOST_CHECKED_BYTES = 2**30  # of a file. Reading all of a large model's checkpoint would take minutes.


def text_for(folder: Path, left_out: Collection[str] = ()) -> str:
    """Returns the manifest of a folder as JSON, without the files whose names are in `left_out`."""
    entries = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != NAME and path.name not in left_out:
            entries[str(path.relative_to(folder))] = _size_and_checksum(path)
    return json.dumps(entries)


def damaged_file(folder: Path) -> str | None:
    """Returns the name of the first file that is missing or has changed, or None if the folder is whole."""
    try:
        entries: dict[str, list[int]] = json.loads((folder / NAME).read_bytes())
    except (OSError, ValueError):
        return NAME
    for name, entry in entries.items():
        try:
            if _size_and_checksum(folder / name) != entry:
                return name
        except (OSError, ValueError):
            return name
    return None


def _size_and_checksum(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while file.tell() < _MOST_CHECKED_BYTES:
            block = file.read(2**20)
            if not block:
                break
            checksum = zlib.crc32(block, checksum)
    return [path.stat().st_size, checksum]
