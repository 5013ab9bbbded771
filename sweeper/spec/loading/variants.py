"""The `search` section with dotted names and `one_of`: the ways to write it, and each variant as a spec of its own."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sweeper.spec.loading import paths
from sweeper.spec.loading.diagnostics import unknown_setting
from sweeper.spec.loading.document import Document, Key, dotted
from sweeper.spec.settings import Data, Model, Spec, Train
from sweeper.spec.space import OneOf, as_dimension
from sweeper.spec.variants import LORA_SETTINGS, MOST_VARIANTS, Variant, shapes_setup

_SHARED = ("data.eval", "data.test", "data.max_eval_examples")
SEARCHABLE = [
    *(name for name in Train.model_fields if name != "objective"),
    *(f"model.{name}" for name in Model.model_fields),
    *(name for each in Data.model_fields if (name := f"data.{each}") not in _SHARED),
]


def spaces(document: Document) -> Iterator[tuple[Key, dict[str, Any]]]:
    """The search and each variant in it, as they are written."""
    if isinstance(search := document.get("search"), dict):
        yield ("search",), search
        for name, given in list(search.items()):
            if isinstance(given, dict) and isinstance(group := given.get("one_of"), dict):
                yield from (
                    (("search", name, "one_of", each), own) for each, own in group.items() if isinstance(own, dict)
                )


def settle(document: Document) -> None:
    search, is_built_in = document.get("search"), document.get("command") is None
    for name, given in search.items() if isinstance(search, dict) else ():
        if isinstance(given, dict) and isinstance(group := given.get("one_of"), dict):
            removed = [each for each in group if ("search", name, "one_of", each) in document.overridden]
            given["one_of"] = {each: own or {} for each, own in group.items() if own is not None or each not in removed}
    for key, space in spaces(document):
        if is_built_in:
            _flatten(document, key, space)
        if key[1:]:
            space.update({name: as_dimension(given) for name, given in space.items()})
        for name, choices in space.items() if is_built_in else ():
            if name in paths.NAMES and isinstance(choices, list):
                space[name] = [paths.settled(document, name, each, (*key, name)) for each in choices]
    if is_built_in:
        _fill_base(document)


def _flatten(document: Document, key: Key, space: dict[str, Any]) -> None:
    """`--set search.model.name=...` arrives nested. And a `train` setting goes by its bare name."""
    moves: dict[Key, tuple[str, Any]] = {}
    for name, given in list(space.items()):
        if name in ("model", "data", "train") and isinstance(given, dict) and "one_of" not in given:
            moves |= {(name, each): (f"{name}.{each}", value) for each, value in space.pop(name).items()}
        elif isinstance(name, str) and name.startswith("train."):
            moves[name,] = name, space.pop(name)
    for old, (name, value) in moves.items():
        space[name := name.removeprefix("train.")] = value
        document.origins[*key, name] = document.where((*key, *old))
        if (*key, *old) in document.overridden:
            document.overridden.add((*key, name))
        if value is None and not key[1:]:
            del space[name]


def _fill_base(document: Document) -> None:
    """A setting that every variant gives needs no value of its own."""
    values, written = document.values, [space for _, space in spaces(document)]
    for section, setting in (("model", "name"), ("data", "train")):
        choices = next((space[f"{section}.{setting}"] for space in written if f"{section}.{setting}" in space), None)
        is_missing = isinstance(values.get(section) or {}, dict) and document.get(section, setting) is None
        if is_missing and choices and isinstance(choices, list):
            document.borrowed.add((section, setting))
            values[section] = (values.get(section) or {}) | {setting: choices[0]}
    # Where the method varies, so does the default learning rate. One that is written must hold for all.
    rate = document.get("train", "learning_rate")
    if rate is not None and any("method" in space for space in written) and "learning_rate" not in values["search"]:
        values["search"]["learning_rate"] = [values["train"].pop("learning_rate")]


def check(spec: Spec, document: Document) -> None:
    owners: dict[str, Any] = {}
    for key, space in spaces(document):
        for name, given in space.items():
            is_group = isinstance(spec.search.get(name), OneOf)
            if key[1:] and (is_group or owners.setdefault(name, key[1]) != key[1]):
                raise document.error(
                    (*key, name), f"{name} is also set by search.{owners.get(name, name)}. Remove one."
                )
            if spec.kind.knows_training:
                _check_name(document, (*key, name), is_group, isinstance(given, list))
    if len(spec.variants) > MOST_VARIANTS:
        raise document.error(
            ("search",), f"the search has over {MOST_VARIANTS} variants. Split it into several studies."
        )


def _check_name(document: Document, key: Key, is_group: bool, is_list: bool) -> None:
    name = str(key[-1])
    if is_group and (name in SEARCHABLE or "." in name):
        raise document.error(key, f"a one_of needs a name of your own, without dots, and not {name}.")
    if name in _SHARED:
        raise document.error(key, f"{name} cannot be searched: all trials answer the same examples.")
    if name == "objective":
        raise document.error(key, "objective cannot be searched. Run one study for each objective.")
    if not is_group and name not in SEARCHABLE:
        homes = [each for each in SEARCHABLE if each.endswith(f".{name}")]
        if homes:
            raise document.error(key, f"unknown setting {dotted(key)}. Did you mean {homes[0]}?")
        raise document.error(key, unknown_setting(key, [each for each in SEARCHABLE if ("." in each) == ("." in name)]))
    if shapes_setup(name) and not is_list:
        raise document.error(key, f"{name} takes a list of choices.")


def document_of(spec: Spec, variant: Variant, document: Document) -> Document:
    """As if the variant had been written alone. An error in it names the line of the search."""
    values, origins = copy.deepcopy(document.values), dict(document.origins)
    own = {name: key for key, space in spaces(document) for name in space if _is_chosen(key, variant)}
    train = values.setdefault("train", {})
    values["search"], values["sweep"] = {}, values.get("sweep", {}) | {"start_from": [], "first_is_reference": False}
    for name, dimension in variant.space.items():
        if not spec.kind.knows_training or name not in variant.values:
            values["search"][name] = dimension if isinstance(dimension, list) else dimension.model_dump()
            place: Key = ("search", name)
            if own[name][1:]:
                train.pop(name, None)
        elif shapes_setup(name):
            place = tuple(name.split(".")) if "." in name else ("train", name)
            values.setdefault(str(place[0]), {})[place[1]] = variant.values[name]
        else:
            continue
        origins[place] = document.where((*own[name], name))
    for name in LORA_SETTINGS if variant.values.get("method") == "full" else ():
        if name not in variant.space:
            train.pop(name, None)
    for section, setting in document.borrowed:
        if f"{section}.{setting}" not in variant.values:
            raise document.error(("search",), f"the variant {variant.label} has no {section}.{setting}.")
    return replace(document, values=values, origins=origins)


def _is_chosen(key: Key, variant: Variant) -> bool:
    return not key[1:] or variant.values[str(key[1])] == key[3]
