"""Words the hints about rows for a user of `init`, who has options and no spec."""

import json
import re
import shlex
from typing import Any

from ruamel.yaml import YAML

from sweeper.api.init.writing import SPEC_FILE
from sweeper.spec.settings import Data, Model

_COLUMNS = r"columns: (?P<columns>\{.*\})"
_OBJECTIVE = re.compile(rf"(?P<w>[Ww])rite under train: objective: (?P<objective>\w+)(, and under data: {_COLUMNS})?")
_ONLY_COLUMNS = re.compile(rf"(?P<w>[Ww])rite under data: {_COLUMNS}")
_EXAMPLE = re.compile(rf"under data, such as\s+{_COLUMNS}")
_NO_HEADER = re.compile(rf"write under data:\s+header: false\s+{_COLUMNS}")
_SETTINGS = [*(f"data.{name}" for name in Data.model_fields), *(f"model.{name}" for name in Model.model_fields)]
_NOT_A_FILE = r"(?<![\w/.-])(?:{})\b(?![.-]\w)"  # a file may be called data.train.jsonl
_TRAIN = re.compile(_NOT_A_FILE.format(r"data\.train"))
_OTHER_SETTING = re.compile(_NOT_A_FILE.format("|".join(map(re.escape, _SETTINGS))) + "|under (data|model): ")


def in_error(message: str, draft: dict[str, Any]) -> str:
    """Returns an error with options in place of settings. For a setting without an option, it shows a spec for it."""
    message = _OBJECTIVE.sub(lambda hint: _verb(hint, "use ") + _options(hint), message)
    message = _ONLY_COLUMNS.sub(lambda hint: _verb(hint, "use ") + _options(hint), message)
    message = _EXAMPLE.sub(lambda hint: f"with {_options(hint)}", message)
    message = _NO_HEADER.sub(lambda hint: f"use {_options(hint)}", message)
    message = message.replace("in data.columns.", "with --columns ROLE=COLUMN,...")
    message = re.sub(r"\bdata\.columns\.(?=\w)", "--columns ", message)
    message = _TRAIN.sub("--data", message)
    if _OTHER_SETTING.search(message):
        message += f"\n  init has no option for that setting. Write it in a {SPEC_FILE} of your own, which begins:"
        for section in ("model", "data", "train"):
            settings = {name: value for name, value in draft.get(section, {}).items() if value != {}}
            message += f"\n    {section}: {json.dumps(settings, ensure_ascii=False)}"
    return message


def in_note(note: str) -> str:
    """Returns a note on a spec that is about to be written. Its search suits one objective, so another needs `init`."""
    return _OBJECTIVE.sub(lambda hint: _verb(hint, f"remove {SPEC_FILE} and run init with ") + _options(hint), note)


def _verb(hint: re.Match[str], words: str) -> str:
    """Returns the words with a capital if those that they replace had one."""
    return words[0].upper() + words[1:] if hint["w"] == "W" else words


def _options(hint: re.Match[str]) -> str:
    options = []
    if hint.groupdict().get("objective"):
        options += ["--objective", hint["objective"]]
    if hint["columns"]:
        columns = YAML(typ="base").load(hint["columns"])
        options += ["--columns", ",".join(f"{role}={name}" for role, name in columns.items())]
    return shlex.join(options)
