"""A study's variants: each choice of a `one_of`, times each searched setting of the model, data or method."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeper.spec.space import OneOf, Range, Search, Space, contains, is_ordered
from sweeper.wording import params_text

LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora")
MOST_VARIANTS = 64


@dataclass(frozen=True)
class Variant:
    """A study with none of that has one variant, without values."""

    values: dict[str, Any]  # what sets it apart
    space: Space  # all that its trials' `params` hold; each of `values` is a list of one
    label: str = ""

    @property
    def key(self) -> str:
        return key_of(self.values)

    def admits(self, point: Mapping[str, Any]) -> bool:
        """The point may leave names out."""
        return all(name in self.space and contains(self.space[name], value) for name, value in point.items())


def key_of(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True) if values else ""


def shapes_setup(name: str) -> bool:
    """For the built-in trainer: whether a worker must load another model, or read other tokens, when it changes."""
    return name.startswith(("model.", "data.")) or name in ("method", "modules_to_save")


def apart(search: Search, built_in: bool, name: str) -> bool:
    return isinstance(search.get(name), OneOf) or (built_in and shapes_setup(name))


def variants_of(search: Search, built_in: bool, method: str, most: int = MOST_VARIANTS) -> list[Variant]:
    """A variant's own values beat the search's. Full tuning draws nothing of LoRA's."""
    shared = {name: each for name, each in search.items() if not isinstance(each, OneOf)}
    if not any(apart(search, built_in, name) for name in search):
        return [Variant({}, shared)]
    groups = {name: each.one_of for name, each in search.items() if isinstance(each, OneOf)}
    found: dict[str, Variant] = {}
    for chosen in itertools.product(*groups.values()):
        named = dict(zip(groups, chosen, strict=True))
        own = {name: each for group, choice in named.items() for name, each in groups[group][choice].items()}
        space: Space = {name: [named[name]] if name in named else shared[name] for name in search} | own
        listed = {
            name: each for name, each in space.items() if apart(search, built_in, name) and isinstance(each, list)
        }
        for values in (dict(zip(listed, each, strict=True)) for each in itertools.product(*listed.values())):
            unused = set(LORA_SETTINGS) - own.keys() if built_in and values.get("method", method) == "full" else set()
            values = {name: value for name, value in values.items() if name not in unused}
            kept = {
                name: [values[name]] if name in values else each for name, each in space.items() if name not in unused
            }
            telling = {name: value for name, value in values.items() if name not in own or len(listed[name]) > 1}
            found.setdefault(key_of(values), Variant(values, kept, params_text(telling)))
            if len(found) > most:
                return list(found.values())
    return list(found.values())


def union(variants: list[Variant]) -> Space:
    """Each name once, with all that any variant may draw for it."""
    if len(variants) == 1:
        return variants[0].space
    space: Space = {}
    for name in dict.fromkeys(name for variant in variants for name in variant.space):
        parts = [variant.space[name] for variant in variants if name in variant.space]
        ranges = [part for part in parts if isinstance(part, Range)]
        ends = [value for part in parts for value in ((part.low, part.high) if isinstance(part, Range) else part)]
        if all(part == parts[0] for part in parts):
            space[name] = parts[0]
        elif ranges and is_ordered(ends):
            is_whole = all(each.integer for each in ranges) and not any(value % 1 for value in ends)
            is_log = any(each.log for each in ranges) and min(ends) > 0
            space[name] = Range(low=min(ends), high=max(ends), log=is_log, integer=is_whole)
        else:
            space[name] = [value for index, value in enumerate(ends) if value not in ends[:index]]
    return space
