"""Reads and checks the dotted names and the `one_of` groups in `search`, and writes out each variant's document."""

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

_SEARCH: Key = ("search",)  # a choice of a `one_of` is at ("search", group, "one_of", choice)
_SHARED = ("data.eval", "data.test", "data.max_eval_examples")
SEARCHABLE = [
    *(name for name in Train.model_fields if name != "objective"),
    *(f"model.{name}" for name in Model.model_fields),
    *(f"data.{name}" for name in Data.model_fields if f"data.{name}" not in _SHARED),
]


def spaces(document: Document) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yields the search and then each choice of its `one_of` groups, as they are written, with their keys."""
    search = document.get("search")
    if not isinstance(search, dict):
        return
    yield _SEARCH, search
    for group, choices in _groups(document).items():
        for choice, space in choices.items():
            if isinstance(space, dict):
                yield ("search", group, "one_of", choice), space


def _groups(document: Document) -> dict[str, dict[str, Any]]:
    """Returns the choices of each `one_of`, by the group's name."""
    search = document.get("search")
    if not isinstance(search, dict):
        return {}
    groups = {}
    for name, given in search.items():
        if isinstance(given, dict) and isinstance(given.get("one_of"), dict):
            groups[name] = given["one_of"]
    return groups


def settle(document: Document) -> None:
    """Rewrites `search` in the one form that `Spec` takes."""
    is_built_in = document.get("command") is None
    _settle_empty_choices(document)
    for key, space in spaces(document):
        if is_built_in:
            _flatten(document, key, space)
        if key != _SEARCH:
            space.update({name: as_dimension(given) for name, given in space.items()})
        if is_built_in:
            _settle_paths(document, key, space)
    if is_built_in:
        _borrow_required(document)
        _share_learning_rate(document)


def _settle_empty_choices(document: Document) -> None:
    """Gives `{}` to each choice with nothing under it. An empty value in `--set` removes the choice instead."""
    for group, choices in _groups(document).items():
        kept = {}
        for choice, space in choices.items():
            is_removed = space is None and ("search", group, "one_of", choice) in document.overridden
            if not is_removed:
                kept[choice] = space or {}
        document.values["search"][group]["one_of"] = kept


def _flatten(document: Document, key: Key, space: dict[str, Any]) -> None:
    """Gives each searched setting its one name: dotted for `model` and `data`, and bare for `train`."""
    for written_at, value in _pop_nested(space).items():
        name = ".".join(map(str, written_at)).removeprefix("train.")
        space[name] = value
        document.origins[*key, name] = document.where((*key, *written_at))
        if (*key, *written_at) in document.overridden:
            document.overridden.add((*key, name))
        if value is None and key == _SEARCH:
            del space[name]


def _pop_nested(space: dict[str, Any]) -> dict[Key, Any]:
    """Takes out the settings that are nested, as `--set search.model.name=...` arrives, or that start with `train.`."""
    taken: dict[Key, Any] = {}
    for name, given in list(space.items()):
        if name in ("model", "data", "train") and isinstance(given, dict) and "one_of" not in given:
            for setting, value in space.pop(name).items():
                taken[name, setting] = value
        elif isinstance(name, str) and name.startswith("train."):
            taken[name,] = space.pop(name)
    return taken


def _settle_paths(document: Document, key: Key, space: dict[str, Any]) -> None:
    for name, choices in space.items():
        if name in paths.NAMES and isinstance(choices, list):
            space[name] = [paths.settled(document, name, choice, (*key, name)) for choice in choices]


def _borrow_required(document: Document) -> None:
    """Fills in `model.name` and `data.train` from the search, so that they need no value of their own."""
    for section, setting in (("model", "name"), ("data", "train")):
        choices = _first_searched(document, f"{section}.{setting}")
        written = document.values.get(section) or {}
        is_missing = isinstance(written, dict) and written.get(setting) is None
        if is_missing and choices and isinstance(choices, list):
            document.borrowed.add((section, setting))
            document.values[section] = written | {setting: choices[0]}


def _first_searched(document: Document, name: str) -> Any:
    """Returns what the first space with this name gives for it, or None if it is not searched."""
    for _, space in spaces(document):
        if name in space:
            return space[name]
    return None


def _share_learning_rate(document: Document) -> None:
    """Moves a fixed learning rate into the search, if the method is searched.

    Each method has its own default rate, but one that is written must hold for all.
    """
    values = document.values
    is_written = document.get("train", "learning_rate") is not None
    method_varies = any("method" in space for _, space in spaces(document))
    if is_written and method_varies and "learning_rate" not in values["search"]:
        values["search"]["learning_rate"] = [values["train"].pop("learning_rate")]


def check(spec: Spec, document: Document) -> None:
    """Refuses a name that cannot be searched or that two groups set, and a search with too many variants."""
    group_by_name: dict[str, Any] = {}
    for key, space in spaces(document):
        for name, given in space.items():
            is_group = isinstance(spec.search.get(name), OneOf)
            if key != _SEARCH:
                group = key[1]
                if is_group:
                    raise document.error((*key, name), f"{name} is also set by search.{name}. Remove one.")
                first_group = group_by_name.setdefault(name, group)
                if first_group != group:
                    raise document.error((*key, name), f"{name} is also set by search.{first_group}. Remove one.")
            if spec.kind.knows_training:
                _check_name(document, (*key, name), is_group=is_group, is_list=isinstance(given, list))
    if len(spec.variants) > MOST_VARIANTS:
        raise document.error(_SEARCH, f"the search has over {MOST_VARIANTS} variants. Split it into several studies.")


def _check_name(document: Document, key: Key, *, is_group: bool, is_list: bool) -> None:
    name = str(key[-1])
    if is_group:
        if name in SEARCHABLE or "." in name:
            raise document.error(key, f"a one_of needs a name of your own, without dots, and not {name}.")
    elif name in _SHARED:
        raise document.error(key, f"{name} cannot be searched: all trials answer the same examples.")
    if name == "objective":
        raise document.error(key, "objective cannot be searched. Run one study for each objective.")
    if not is_group and name not in SEARCHABLE:
        raise document.error(key, _unknown_name(key))
    if shapes_setup(name) and not is_list:
        raise document.error(key, f"{name} takes a list of choices.")


def _unknown_name(key: Key) -> str:
    """Returns the message for a name that is not searchable, with a guess at the one that was meant."""
    name = str(key[-1])
    for known in SEARCHABLE:
        if known.endswith(f".{name}"):
            return f"unknown setting {dotted(key)}. Did you mean {known}?"
    is_dotted = "." in name
    return unknown_setting(key, [known for known in SEARCHABLE if ("." in known) == is_dotted])


def document_of(spec: Spec, variant: Variant, document: Document) -> Document:
    """Returns the document as if the variant had been written alone. An error in it names the line of the search."""
    alone = replace(document, values=copy.deepcopy(document.values), origins=dict(document.origins))
    train = alone.values.setdefault("train", {})
    alone.values["search"] = {}
    alone.values["sweep"] = alone.values.get("sweep", {}) | {"start_from": [], "first_is_reference": False}
    _place_space(spec, variant, document, alone)
    if variant.values.get("method") == "full":
        for name in LORA_SETTINGS:
            if name not in variant.space:
                train.pop(name, None)
    for section, setting in document.borrowed:
        if f"{section}.{setting}" not in variant.values:
            raise document.error(_SEARCH, f"the variant {variant.label} has no {section}.{setting}.")
    return alone


def _place_space(spec: Spec, variant: Variant, document: Document, alone: Document) -> None:
    """Writes what the variant searches into `alone`'s search, and what sets it apart into `alone`'s other sections."""
    written_in = _spaces_by_name(document, variant)
    for name, dimension in variant.space.items():
        if not spec.kind.knows_training or name not in variant.values:
            section = "search"
            setting = name
            value = dimension if isinstance(dimension, list) else dimension.model_dump()
            if written_in[name] != _SEARCH:  # a choice's value overrides a fixed one
                alone.values["train"].pop(name, None)
        elif shapes_setup(name):
            section, _, setting = name.rpartition(".")
            section = section or "train"
            value = variant.values[name]
        else:
            continue  # the name of a `one_of`
        alone.values.setdefault(section, {})[setting] = value
        alone.origins[section, setting] = document.where((*written_in[name], name))


def _spaces_by_name(document: Document, variant: Variant) -> dict[str, Key]:
    """Returns, for each searched name, the key of the space that gives it to this variant."""
    keys: dict[str, Key] = {}
    for key, space in spaces(document):
        if key != _SEARCH:
            _, group, _, choice = key
            if variant.values[str(group)] != choice:
                continue
        keys |= dict.fromkeys(space, key)
    return keys
