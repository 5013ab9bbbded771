"""Writes the settings as a JSON Schema for editors, and as docs/spec.md: `python -m sweeper.spec.reference`."""

import json
import typing
from typing import Any

from pydantic.fields import FieldInfo

from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.loading.document import Key, dotted
from sweeper.spec.settings import Spec

_INTRODUCTION = """\
# The spec

<!-- Generated from sweeper/spec/settings/ by `make docs`. -->

A spec is one YAML 1.2 file. Only `model.name` and `data.train` are required, or `command` for
[your own script](scripts.md). `sweeper check SPEC` validates it, and `--set a.b=value` changes one setting.
`sweeper schema` prints a JSON Schema for editors; `sweeper init` writes one beside the spec.

Inputs named in the file are relative to the file. `output_dir`, SQLite URLs and anything in `--set` are relative to the
working directory. `--storage` beats `$SWEEPER_STORAGE`, which beats the file.
"""
_SAME_AS_TRAIN = (("data", "eval"), ("data", "test"), ("metrics", "NAME", "data"))
# What people write for these is not the type that they are read into.
_ALSO_TEXT = (
    "checkpoint_every",
    "timeout",
    "trial_timeout",
    "stall_timeout",
    "max_memory",
    "added_tokens",
    "modules_to_save",
    "tags",
    "learn_from",
    "time",
    "setup",
)
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> dict[str, Any]:
    """Returns the schema of a spec as people write it, which allows more than `Spec` does."""
    schema: dict[str, Any] = _with_standard_bounds(Spec.model_json_schema())
    del schema["required"]
    for section in (schema, *schema["$defs"].values()):
        settings = section.get("properties", {})
        for name in settings.keys() & _ALSO_TEXT:
            settings[name] = _or_text(settings[name])
    sweep = schema["$defs"]["Sweep"]["properties"]
    for name in ("metric", "direction"):  # a list of either is taken apart before it is validated
        sweep[name] = _or_list(sweep[name])
    return schema | {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "sweeper spec"}


def _or_text(setting: dict[str, Any]) -> dict[str, Any]:
    notes: dict[str, Any] = {key: setting[key] for key in ("description", "default") if key in setting}
    rules = {key: value for key, value in setting.items() if key not in notes}
    return {"anyOf": [rules, {"type": "string"}], **notes}


def _or_list(setting: dict[str, Any]) -> dict[str, Any]:
    return {
        "anyOf": [setting, {"type": "array", "items": setting}],
        "description": setting["description"],
        "default": setting["default"],
    }


def _with_standard_bounds(node: Any) -> Any:
    """Renames the bounds that pydantic leaves under its own names, such as `ge`, to JSON Schema's."""
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_standard_bounds(item) for item in node]
    return node


def page() -> str:
    """Returns the text of docs/spec.md."""
    lines = [_INTRODUCTION]
    for key, section in SECTIONS.items():
        if key in _SAME_AS_TRAIN:
            continue
        lines += [f"## {_title(key)}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            if field.description:
                lines.append(f"| `{name}` | {_default(field)} | {_meaning(field)} |")
        lines.append("")
    return "\n".join(lines)


def _title(key: Key) -> str:
    if not key:
        return "Top level"
    if key == ("data", "train"):
        return "A Hub dataset"
    return f"`{dotted(key)}`"


def _default(field: FieldInfo) -> str:
    """Returns the table's cell for the default. A field's example stands for it, as words or as a value."""
    if field.examples:
        example = str(field.examples[0])
        return example if " " in example else f"`{example}`"
    if field.is_required():
        return "required"
    shown = json.dumps(field.default, default=lambda section: section.model_dump()).replace('"', "")
    return f"`{shown}`"


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation))
        text += f" One of {choices}."
    return text


if __name__ == "__main__":
    print(page(), end="")
