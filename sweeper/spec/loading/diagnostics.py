"""Pydantic's findings as sentences: where, what, and how to mend it."""

import json
import re
from collections.abc import Iterator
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
_OTHER_NAMES = {
    "lr": "learning_rate", "r": "lora_r", "rank": "lora_r", "lora_rank": "lora_r", "alpha": "lora_alpha",
    "num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size", "optim": "optimizer",
    "n_trials": "trials", "max_seq_length": "max_length", "gradient_checkpointing": "activation_checkpointing",
    "min": "low", "max": "high", "validation": "eval", "gpus": "devices",
}  # fmt: skip


def _section_of(key: Key) -> Key:
    names = tuple(part for part in key if not isinstance(part, int))
    if names[:2] == ("sweep", "limits") and names[2:]:
        return ("sweep", "limits", "NAME")
    return ("metrics", "NAME", *names[2:]) if names[:1] == ("metrics",) and names[1:] else names


def unknown_setting(key: Key, known: list[str]) -> str:
    name = str(key[-1])
    meant = _OTHER_NAMES.get(name, name)
    homes = [
        section for section, kind in SECTIONS.items() if meant in kind.model_fields and section != _section_of(key[:-1])
    ]
    homes.sort(key=lambda section: "NAME" in section)
    if meant in known:
        hint = f"Did you mean {meant}?"
    elif homes and key[0] != "search":
        hint = f"Did you mean {dotted((*homes[0], meant))}?"
    else:
        hint = suggest(name, known)
    return f"unknown setting {dotted(key)}. {hint}"


def explain(error: ValidationError, document: Document) -> InputError:
    """Unknown names come first: a misspelt one also shows up as a missing one."""
    found = sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    return InputError("\n".join(dict.fromkeys(_lines(found, document))))


def _lines(found: list[ErrorDetails], document: Document) -> Iterator[str]:
    for item in found:
        key = tuple(part for part in item["loc"] if not re.fullmatch(r"<\w+>|\[key\]", str(part)))
        yield str(document.error(key, problem(item, key)))


def problem(item: ErrorDetails, key: Key) -> str:
    name, value = dotted(key), item["input"]
    if item["type"] == "extra_forbidden":
        return unknown_setting(key, list(SECTIONS.get(_section_of(key[:-1]), Range).model_fields))
    if item["type"] == "missing":
        return f"{name} is required."
    if item["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", item["ctx"]["expected"])
        subject = f"unknown setting {name}" if "[key]" in item["loc"] else f"{name} cannot be {_shown(value)}"
        return f"{subject}. {suggest(str(value), choices)}"
    if item["type"] in ("model_type", "dict_type"):
        example = next(iter(SECTIONS[section].model_fields)) if (section := _section_of(key)) in SECTIONS else "name"
        return f"{name} must be a mapping, such as {{{example}: ...}}, not {_shown(value)}."
    rule = item["msg"].removeprefix("Value error, ")
    rule = re.sub(r"^\w+ should", "must", rule).replace("a valid ", "a ").replace("a integer", "a whole number")
    rule = re.sub(r", (unable to|got a) .*| after validation.*", "", rule).replace("a boolean", "true or false")
    return f"{name} {rule}, not {_shown(value)}." if rule.startswith("must be") else f"{name} {rule}."


def _shown(value: Any) -> str:
    return "empty" if value is None else json.dumps(value, ensure_ascii=False, default=str)[:80]
