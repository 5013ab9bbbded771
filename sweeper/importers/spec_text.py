"""Writes a finished draft as the text of a spec, and its report as the comment above that."""

import os
import re
from pathlib import Path
from typing import Any

from sweeper.errors import redact
from sweeper.importers.draft import Draft
from sweeper.spec.inline_yaml import inline_yaml
from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.settings import Spec
from sweeper.wording import printable

_LINE_BREAK = re.compile(r"[\n\u2028\u2029]")


def report_lines(draft: Draft, headline: str) -> list[str]:
    """Returns what was assumed and what was lost, as lines that are safe in a terminal and in a YAML comment."""
    lines = [headline]
    sections = {"Your script must:": draft.to_do, "Assumed:": draft.assumed, "Not carried over:": draft.lost}
    for title, notes in sections.items():
        if notes:
            lines.append(title)
            lines.extend(f"  {note}" for note in dict.fromkeys(notes))
    return [printable(redact(_LINE_BREAK.sub(" ", line))) for line in lines]


def spec_text(draft: Draft) -> str:
    """Returns the YAML of the spec."""
    settings = draft.settings
    if "data.train" in settings:
        settings = _with_relative_paths(settings, draft.folder)

    def line(name: str) -> str:
        text = f"{inline_yaml(name.split('.', 1)[-1])}: {inline_yaml(settings[name])}"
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
