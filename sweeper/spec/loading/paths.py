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
NAMES = ("model.name", "model.adapter", "model.chat_template", *_SOURCES)  # the settings that may hold a path
_PATH_STARTS = (".", "/", "~")  # no Hub id starts with one of these


def settle(spec: Spec, document: Document) -> None:
    """Rewrites the document's paths. An adapter that is given as `model.name` moves to `model.adapter`."""
    values = document.values
    values["output_dir"] = os.path.normpath(Path(spec.output_dir).expanduser().absolute())
    if not spec.kind.knows_training:
        return
    model, data = spec.built_in()
    written = spec.model_dump(mode="json", include={"model", "data"})
    for name in NAMES:
        section, setting = name.split(".")
        is_share = section == "data" and setting in data.shares
        if setting in values[section] and not is_share:
            values[section][setting] = settled(document, name, written[section][setting])
    _settle_metrics(spec, document)
    folder = Path(values["model"]["name"])
    if "model.name" not in spec.space and adapters.is_adapter(folder):
        values["model"] |= adapters.as_base_and_adapter(model, str(folder), folder)


def _settle_metrics(spec: Spec, document: Document) -> None:
    for name, measure in spec.metrics.items():
        entry = document.values["metrics"][name]
        source = measure.model_dump(mode="json")["data"]
        if source is not None:
            entry["data"] = _settled_source(document, source, ("metrics", name, "data"))
        # A scorer that the file names stays relative, so that it follows a project that is moved.
        for setting, function in measure.function_from(Path.cwd()).items():
            if document.is_overridden(("metrics", name, setting)):
                entry[setting] = function


def _is_local(written: str, path: Path) -> bool:
    """Returns whether a source's `hub` names files on this machine."""
    if written.startswith(_PATH_STARTS) or path.exists():
        return True
    return bool(glob.glob(str(path), recursive=True))  # noqa: PTH207


def settled_point(document: Document, point: dict[str, Any], key: Key) -> dict[str, Any]:
    """Returns a point of the search, which was written at `key`, with absolute paths."""
    return {name: settled(document, name, value, key) for name, value in point.items()}


def settled(document: Document, name: str, value: Any, key: Key | None = None) -> Any:
    """Returns a value of the setting `name` with absolute paths. `key` is where it was written, if not at `name`."""
    key = key or tuple(name.split("."))
    if name in _SOURCES:
        return _settled_source(document, value, key)
    if name not in NAMES or not isinstance(value, str):
        return value
    if name == "model.chat_template":
        return _settled_template(document, value, key)
    path = _absolute(document, value, key)
    if value.startswith(_PATH_STARTS) or path.is_dir():
        return str(path)
    return value  # a Hub id


def _absolute(document: Document, path: str, key: Key) -> Path:
    return Path(os.path.normpath(document.base_of(key) / Path(path).expanduser()))


def _settled_source(document: Document, source: Any, key: Key) -> Any:
    """Returns a source of data, or a list of them, with absolute paths. A list of one becomes that one."""
    if isinstance(source, str):
        return str(_absolute(document, source, key))
    if isinstance(source, list):
        sources = [_settled_source(document, item, key) for item in source]
        return sources[0] if len(sources) == 1 else sources
    if isinstance(source, dict) and isinstance(source.get("hub"), str):
        path = _absolute(document, source["hub"], (*key, "hub"))
        if _is_local(source["hub"], path):
            return source | {"hub": str(path)}
    return source


def _settled_template(document: Document, template: str, key: Key) -> str:
    """Returns Jinja text and a template's name as they are, and a file's text in place of its path."""
    if "{" in template:
        return template
    path = _absolute(document, template, key)
    if path.is_file():
        return read_text(path)
    names = chat_templates.names()
    if template in names:
        return template
    hint = "Give a file, Jinja text, or a name such as chatml, llama3 or qwen3."
    if close_names := difflib.get_close_matches(template.lower(), names, n=1):
        hint += f" Did you mean {close_names[0]}?"
    raise document.error(key, f"{path} does not exist. {hint}")
