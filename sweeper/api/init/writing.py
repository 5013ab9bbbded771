"""Writes a spec with its files, and never over a user's own."""

import json
from pathlib import Path

import regex

from sweeper.errors import InputError
from sweeper.spec.reference import json_schema

SPEC_FILE = "sweep.yaml"
_SCHEMA_FILE = "sweep.schema.json"


def text_of(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def study_name(file: Path) -> str:
    return regex.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:60] or "sweep"


def refuse_to_overwrite(path: Path, content: str | None = None) -> None:
    """Raises if a file exists, unless it already has this `content`."""
    if path.exists() and (content is None or path.read_bytes() != content.encode()):
        raise InputError(f"{path} already exists. Remove it, or name another folder: sweeper init DIR")


def write_spec(folder: Path, spec: str, other_files: dict[str, str] | None = None) -> list[Path]:
    """Writes a spec, any other files, and the schema that editors read. Returns the paths of all but the schema."""
    contents = {SPEC_FILE: f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{spec}"}
    contents.update(other_files or {})
    for name, content in contents.items():
        refuse_to_overwrite(folder / name, content)
    schema = json.dumps(json_schema(), indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    (folder / _SCHEMA_FILE).write_text(schema, encoding="utf-8")
    return [folder / name for name in contents]
