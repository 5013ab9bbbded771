"""Writes a value as YAML on one line, for the specs and the parts of specs that sweeper writes for people."""

import json
import re
from typing import Any

_PLAIN_WORD = re.compile(r"(?!(?i:true|false|null)$)[A-Za-z][\w./-]*", re.ASCII)  # needs no quotes in YAML
_ESCAPED_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")  # but not in JSON


def inline_yaml(value: Any) -> str:
    if isinstance(value, dict):
        entries = [f"{inline_yaml(name)}: {inline_yaml(item)}" for name, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(inline_yaml(item) for item in value) + "]"
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str)
    return _ESCAPED_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
