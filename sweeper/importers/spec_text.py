"""Writes a finished draft as the text of a spec, and its report as the comment above that."""

import json
import os
import re
from pathlib import Path
from typing import Any

from sweeper.errors import redact
from sweeper.importers.draft import Draft
from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.settings import Spec
from sweeper.wording import printable

_PLAIN_WORD = re.compile(r"(?!(?i:true|false|null)$)[A-Za-z][\w./-]*", re.ASCII)  # needs no quotes in YAML
_ESCAPED_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")  # but not in JSON
_LINE_BREAK = re.compile(r"[\n\u2028\u2029]")


def report_lines(draft: Draft, headline: str) -> list[str]:
    """Returns what was assumed and what was lost, as lines that are safe in a terminal and in a YAML comment."""
    lines = [headline]
    for title, notes in (("Assumed:", draft.assumed), ("Not carried over:", draft.lost)):
        if notes:
            lines.append(title)
            lines.extend(f"  {note}" for note in dict.fromkeys(notes))
    return [printable(redact(_LINE_BREAK.sub(" ", line))) for line in lines]


def spec_text(draft: Draft, folder: Path) -> str:
    """Returns the YAML of a spec that is to be in `folder`."""
    settings = _with_relative_paths(draft.settings, folder)

    def line(name: str) -> str:
        text = f"{name.rpartition('.')[2]}: {_inline_yaml(settings[name])}"
        if draft.remarks[name]:
            text += f"   # {draft.remarks[name]}"
        return text + "\n"

    text = ""
    for top_name in Spec.model_fields:
        if top_name in settings:
            text += line(top_name)
        elif names := _names_in_section(top_name, settings):
            text += f"\n{top_name}:\n"
            text += "".join(f"  {line(name)}" for name in names)
    return text


def _names_in_section(section: str, settings: dict[str, Any]) -> list[str]:
    """Returns the dotted names that are set in a section, in the order of its fields if it has fixed ones."""
    if (section,) not in SECTIONS:
        return [name for name in settings if name.startswith(f"{section}.")]
    declared = [f"{section}.{name}" for name in SECTIONS[(section,)].model_fields]
    return [name for name in declared if name in settings]


def _with_relative_paths(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes the paths within the working directory relative, so that the spec moves with the project."""
    train = [_relative(source, folder) for source in settings["data.train"]]
    changes = {
        "data.train": train if len(train) > 1 else train[0],
        "data.eval": _relative(settings["data.eval"], folder),
    }
    for name, entry in settings.items():
        if name.startswith("metrics."):
            changes[name] = {"reward": _relative(entry["reward"], folder)}
    return settings | changes


def _relative(source: Any, folder: Path) -> Any:
    if isinstance(source, dict):
        path = _relative(source["hub"], folder)
        if path != source["hub"] and not path.startswith("."):
            path = f"./{path}"  # Without the dot, a missing file would be looked for on the Hub.
        return source | {"hub": path}
    if isinstance(source, str) and Path(source).is_relative_to(Path.cwd()):
        return os.path.relpath(source, folder)
    return source


def _inline_yaml(value: Any) -> str:
    """Returns a value as YAML on one line."""
    if isinstance(value, dict):
        entries = [f"{_inline_yaml(name)}: {_inline_yaml(item)}" for name, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_inline_yaml(item) for item in value) + "]"
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return _ESCAPED_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
