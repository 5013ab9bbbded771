"""`init`: writes a spec that runs as it is."""

from importlib.resources import files
from pathlib import Path

from sweeper.errors import InputError

_PACKAGED = files("sweeper") / "quickstart"
_DATA = "orders.jsonl"


def write_quickstart(folder: Path) -> list[Path]:
    contents = {"sweep.yaml": (_PACKAGED / "sweep.yaml").read_bytes(), _DATA: (_PACKAGED / _DATA).read_bytes()}
    for name, content in contents.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise InputError(f"{folder / name} already exists. Remove it, or name another folder: sweeper init DIR")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in contents]
