"""Makes the paths in a spec absolute: from the file's folder, or for `--set`, from the working directory."""

import difflib
import glob
import os
from pathlib import Path
from typing import Any

from sweeper.spec.inputs import adapters, chat_templates
from sweeper.spec.loading.document import Document, Key, read_text
from sweeper.spec.settings import SPLITS, Spec

_SOURCES = tuple(f"data.{name}" for name in SPLITS)
NAMES = ("model.name", "model.adapter", "model.chat_template", *_SOURCES)


def settle(spec: Spec, document: Document) -> None:
    values = document.values
    values["output_dir"] = os.path.normpath(Path(spec.output_dir).expanduser().absolute())
    if not spec.kind.knows_training:
        return
    written = spec.model_dump(mode="json", include={"model", "data", "metrics"})
    for section, setting in (name.split(".") for name in NAMES):
        is_share = section == "data" and setting in spec.built_in()[1].shares
        if setting in values[section] and not is_share:
            values[section][setting] = settled(document, f"{section}.{setting}", written[section][setting])
    for name, measure in spec.metrics.items():
        if (source := written["metrics"][name]["data"]) is not None:
            values["metrics"][name]["data"] = settled(document, "data.train", source, ("metrics", name, "data"))
        # One that the file names stays relative, so that it follows a project that is moved.
        if measure.scorer and document.is_overridden(("metrics", name, "scorer")):
            values["metrics"][name]["scorer"] = measure.scorer_from(Path.cwd())
    if "model.name" not in spec.space and adapters.is_adapter(folder := Path(values["model"]["name"])):
        values["model"] |= adapters.as_base_and_adapter(spec.built_in()[0], str(folder), folder)


def _is_local(written: str, path: Path) -> bool:
    """Returns whether a source's `hub` names files on this machine."""
    if written.startswith((".", "/", "~")) or path.exists():
        return True
    return bool(glob.glob(str(path), recursive=True))  # noqa: PTH207


def settled_point(document: Document, point: dict[str, Any], key: Key) -> dict[str, Any]:
    return {name: settled(document, name, value, key) for name, value in point.items()}


def settled(document: Document, name: str, value: Any, key: Key | None = None) -> Any:
    """A value of the setting `name`, which was written at `key`."""
    key = key or tuple(name.split("."))

    def absolute(path: str, *more: str) -> Path:
        return Path(os.path.normpath(document.base_of((*key, *more)) / Path(path).expanduser()))

    if name in _SOURCES and isinstance(value, list):
        sources = [settled(document, name, each, key) for each in value]
        return sources if len(sources) != 1 else sources[0]
    if name in _SOURCES and isinstance(value, dict) and isinstance(value.get("hub"), str):
        path = absolute(value["hub"], "hub")
        return value | {"hub": str(path)} if _is_local(value["hub"], path) else value
    if name not in NAMES or not isinstance(value, str) or (name == "model.chat_template" and "{" in value):
        return value
    path = absolute(value)
    if name != "model.chat_template":
        return str(path) if name in _SOURCES or value.startswith((".", "/", "~")) or path.is_dir() else value
    if path.is_file():
        return read_text(path)
    if value not in (names := chat_templates.names()):
        near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(value.lower(), names, n=1))
        hint = f"Give a file, Jinja text, or a name such as chatml, llama3 or qwen3.{near}"
        raise document.error(key, f"{path} does not exist. {hint}")
    return value
