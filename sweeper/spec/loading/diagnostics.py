"""Turns pydantic's errors into sentences that say where the mistake is, what it is, and how to fix it."""

import json
import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sweeper.errors import InputError, suggest
from sweeper.spec import settings
from sweeper.spec.limits import Limit
from sweeper.spec.loading.document import Document, Key, dotted
from sweeper.spec.space import Range
from sweeper.spec.values import Section

SECTIONS: dict[Key, type[Section]] = {
    (): settings.Spec,
    ("model",): settings.Model,
    ("data",): settings.Data,
    ("data", "train"): settings.HubSource,
    ("data", "eval"): settings.HubSource,
    ("data", "test"): settings.HubSource,
    ("train",): settings.Train,
    ("metrics", "NAME"): settings.Measure,
    ("metrics", "NAME", "data"): settings.HubSource,
    ("sweep",): settings.Sweep,
    ("sweep", "generation"): settings.Generation,
    ("sweep", "limits", "NAME"): Limit,
    ("resources",): settings.Resources,
    ("resources", "slurm"): settings.Slurm,
    ("wandb",): settings.Wandb,
}

# What people call these settings in transformers, PEFT and Optuna.
OTHER_NAMES = {
    "lr": "learning_rate", "r": "lora_r", "rank": "lora_r", "lora_rank": "lora_r", "alpha": "lora_alpha",
    "num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size", "optim": "optimizer",
    "n_trials": "trials", "max_seq_length": "max_length", "gradient_checkpointing": "activation_checkpointing",
    "min": "low", "max": "high", "validation": "eval", "gpus": "devices",
}  # fmt: skip
# The parts of an error's location that nobody wrote: the tag of a union's branch, and the mark of a bad key.
_PYDANTIC_MARK = re.compile(r"<\w+>|\[key\]")


def _section_of(key: Key) -> Key:
    """Returns `key` as `SECTIONS` spells it: without list indices, and with `NAME` for a user's name."""
    names = tuple(part for part in key if not isinstance(part, int))
    if names[:2] == ("sweep", "limits") and names[2:]:
        return ("sweep", "limits", "NAME")
    if names[:1] == ("metrics",) and names[1:]:
        return ("metrics", "NAME", *names[2:])
    return names


def unknown_setting(key: Key, known: list[str]) -> str:
    """Returns the message for an unknown setting, with a guess from `known` or from another section."""
    name = str(key[-1])
    meant = OTHER_NAMES.get(name, name)
    written_in = _section_of(key[:-1])
    homes = [section for section, kind in SECTIONS.items() if meant in kind.model_fields and section != written_in]
    homes.sort(key=lambda section: "NAME" in section)
    if meant in known:
        hint = f"Did you mean {meant}?"
    elif homes and key[0] != "search":
        hint = f"Did you mean {dotted((*homes[0], meant))}?"
    else:
        hint = suggest(name, known)
    return f"unknown setting {dotted(key)}. {hint}"


def explain(error: ValidationError, document: Document) -> InputError:
    """Returns an error with a line for each mistake.

    Unknown names come first, because a misspelt one also shows up as a missing one.
    """
    lines = []
    for item in sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden"):
        key = tuple(part for part in item["loc"] if not _PYDANTIC_MARK.fullmatch(str(part)))
        lines.append(str(document.error(key, problem(item, key))))
    return InputError("\n".join(dict.fromkeys(lines)))


def problem(item: ErrorDetails, key: Key) -> str:
    """Returns one of pydantic's errors as a sentence about the setting at `key`."""
    name = dotted(key)
    value = item["input"]
    if item["type"] == "extra_forbidden":
        section = SECTIONS.get(_section_of(key[:-1]), Range)
        return unknown_setting(key, list(section.model_fields))
    if item["type"] == "missing":
        return f"{name} is required."
    if item["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", item["ctx"]["expected"])
        hint = suggest(str(value), choices)
        if "[key]" in item["loc"]:
            return f"unknown setting {name}. {hint}"
        return f"{name} cannot be {_shown(value)}. {hint}"
    if item["type"] in ("model_type", "dict_type"):
        return f"{name} must be a mapping, such as {{{_first_setting_under(key)}: ...}}, not {_shown(value)}."
    rule = _reworded(item["msg"])
    if rule.startswith("must be"):
        return f"{name} {rule}, not {_shown(value)}."
    return f"{name} {rule}."


def _first_setting_under(key: Key) -> str:
    section = SECTIONS.get(_section_of(key))
    if section is None:
        return "name"
    return next(iter(section.model_fields))


def _reworded(message: str) -> str:
    """Turns pydantic's "Input should be a valid integer, unable to ..." into "must be a whole number"."""
    rule = message.removeprefix("Value error, ")
    rule = re.sub(r"^\w+ should", "must", rule)
    rule = rule.replace("a valid ", "a ").replace("a integer", "a whole number")
    rule = re.sub(r", (unable to|got a) .*| after validation.*", "", rule)
    return rule.replace("a boolean", "true or false")


def _shown(value: Any) -> str:
    if value is None:
        return "empty"
    return json.dumps(value, ensure_ascii=False, default=str)[:80]
