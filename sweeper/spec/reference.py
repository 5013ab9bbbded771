"""The settings as a JSON Schema for editors, and as docs/spec.md: `python -m sweeper.spec.reference`."""

import json
import typing
from typing import Any

from pydantic.fields import FieldInfo

from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.settings import Spec

_INTRODUCTION = """\
# The spec

<!-- Generated from sweeper/spec/settings.py by `make docs`. -->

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
    schema = _with_standard_bounds(Spec.model_json_schema())
    del schema["required"]
    for section in (schema, *schema["$defs"].values()):
        for name, field in section.get("properties", {}).items():
            if name in _ALSO_TEXT:
                notes = {key: field.pop(key) for key in ("description", "default") if key in field}
                section["properties"][name] = {"anyOf": [field, {"type": "string"}], **notes}
    for name in ("metric", "direction"):  # a list of either is taken apart before it is validated
        one = schema["$defs"]["Sweep"]["properties"][name]
        schema["$defs"]["Sweep"]["properties"][name] = {"anyOf": [one, {"type": "array", "items": one}]} | {
            key: one[key] for key in ("description", "default")
        }
    schema["$defs"]["OneOf"]["properties"]["one_of"] = {"type": "object"}  # a variant also takes fixed values
    return dict(schema) | {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "sweeper spec"}


def _with_standard_bounds(node: Any) -> Any:
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in node.items()}
    return [_with_standard_bounds(item) for item in node] if isinstance(node, list) else node


def page() -> str:
    parts = [_INTRODUCTION]
    for key, section in SECTIONS.items():
        if key not in _SAME_AS_TRAIN:
            title = "A Hub dataset" if key == ("data", "train") else f"`{'.'.join(map(str, key))}`"
            rows = (_row(name, field) for name, field in section.model_fields.items() if field.description)
            parts.append(f"## {title if key else 'Top level'}\n\n| Setting | Default | Meaning |\n|---|---|---|")
            parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


def _row(name: str, field: FieldInfo) -> str:
    if field.examples:
        default = f"`{field.examples[0]}`" if " " not in field.examples[0] else field.examples[0]
    elif field.is_required():
        default = "required"
    else:
        value = field.default
        shown = json.dumps(value, default=lambda section: section.model_dump()).replace('"', "")
        default = f"`{shown}`"
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    choices = f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}." * is_choice
    return f"| `{name}` | {default} | {' '.join((field.description or '').split())}{choices} |"


if __name__ == "__main__":
    print(page(), end="")
