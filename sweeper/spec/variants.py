"""A study's variants: each choice of a `one_of`, times each searched setting of the model, data or method.

Every study has variants. A plain study, which searches none of those, has exactly one. This is the only module that
turns a study's settings into a variant's.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sweeper.spec.space import OneOf, Range, Space, contains, is_ordered
from sweeper.wording import params_text

if TYPE_CHECKING:
    from sweeper.spec.settings import Spec

LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora")
MOST_VARIANTS = 64
VARIANT_SECTIONS = ("model", "data", "train", "search")  # those in which variants differ


def key_of(values: Mapping[str, Any]) -> str:
    """Returns the name by which trials and the store know the variant with these values."""
    return json.dumps(values, sort_keys=True)


PLAIN_KEY = key_of({})  # of a plain study's one variant, which no value sets apart


@dataclass(frozen=True)
class Variant:
    """A model, its data and its fixed settings."""

    values: dict[str, Any]  # what sets it apart
    space: Space  # all that its trials' `params` hold; each of `values` is a list of one
    label: str  # names it among the others
    study: "Spec" = field(compare=False, repr=False)

    @cached_property
    def key(self) -> str:
        return key_of(self.values)

    @cached_property
    def spec(self) -> "Spec":
        """Returns the settings that its trials run with.

        They are built on first use, since the loader lists the variants before it has checked their values.
        """
        if not (self.values and self.study.kind.knows_training):
            return self.study.with_settings({"search": self.space})
        search = {name: dimension for name, dimension in self.space.items() if name not in self.values}
        return variant_spec(self.study, self._sections() | {"search": search})

    def _sections(self) -> dict[str, Any]:
        """Returns `model`, `data` and `train` with this variant's values, and the defaults that follow from those."""
        study = self.study
        sections = study.model_dump(include={"model", "data", "train"})
        for name, value in self.values.items():
            section, _, setting = name.rpartition(".")
            if section or name in sections["train"]:
                sections[section or "train"][setting] = value
        method = sections["train"]["method"]
        if "method" in self.values:
            sections["train"]["learning_rate"] = study.train.task.learning_rate(method)
        if method == "full":
            sections["train"] = {name: value for name, value in sections["train"].items() if name not in LORA_SETTINGS}
        if sections["model"]["quantization"] == "auto":
            sections["model"]["quantization"] = "nf4" if method == "lora" else "none"
        return {name: getattr(study, name).model_validate(values) for name, values in sections.items()}

    def admits(self, point: Mapping[str, Any]) -> bool:
        """Tells whether the point lies in this variant's space. It may leave names out."""
        return all(name in self.space and contains(self.space[name], value) for name, value in point.items())


def variant_spec(study: "Spec", sections: Mapping[str, Any]) -> "Spec":
    """Returns the study's settings with one variant's `VARIANT_SECTIONS`. The points to start from are the study's."""
    return study.with_settings({**sections, "sweep.start_from": [], "sweep.first_is_reference": False})


def removed_variant(study: "Spec", key: str) -> Variant:
    """Returns a variant that has trials, but that the search no longer names. Nothing can be drawn for it."""
    return Variant(values=json.loads(key), space={}, label=key, study=study)


def shapes_setup(name: str) -> bool:
    """Tells whether a worker of the built-in trainer must load another model, or other tokens, when it changes."""
    return name.startswith(("model.", "data.")) or name in ("method", "modules_to_save")


def sets_apart(study: "Spec", name: str) -> bool:
    """Tells whether each value of this searched name makes a variant."""
    return isinstance(study.search.get(name), OneOf) or (study.kind.knows_training and shapes_setup(name))


def variants_of(study: "Spec") -> tuple[Variant, ...]:
    """Builds the study's variants. It stops at one more than `MOST_VARIANTS`, which the loader refuses."""
    groups = {name: group.one_of for name, group in study.search.items() if isinstance(group, OneOf)}
    by_key: dict[str, Variant] = {}
    for choices in itertools.product(*groups.values()):
        for variant in _variants_of_choice(study, dict(zip(groups, choices, strict=True))):
            by_key.setdefault(variant.key, variant)
            if len(by_key) > MOST_VARIANTS:
                return tuple(by_key.values())
    return tuple(by_key.values())


def _variants_of_choice(study: "Spec", choices: Mapping[str, str]) -> Iterator[Variant]:
    """Yields the variants with one choice of each `one_of`. A choice's own values beat the search's."""
    space: Space = {}
    of_choices: Space = {}
    for name, searched in study.search.items():
        if isinstance(searched, OneOf):
            space[name] = [choices[name]]
            of_choices |= searched.one_of[choices[name]]
        else:
            space[name] = searched
    space |= of_choices
    listed = {name: given for name, given in space.items() if sets_apart(study, name) and isinstance(given, list)}
    for combination in itertools.product(*listed.values()):
        values = dict(zip(listed, combination, strict=True))
        unused = set()
        if study.kind.knows_training and values.get("method", study.train.method) == "full" and not study.is_plain:
            unused = set(LORA_SETTINGS) - of_choices.keys()  # they are searched for the variants that tune adapters
        values = {name: value for name, value in values.items() if name not in unused}
        kept = {name: dimension for name, dimension in space.items() if name not in unused}
        kept |= {name: [value] for name, value in values.items()}
        telling = {name: value for name, value in values.items() if name not in of_choices or len(listed[name]) > 1}
        yield Variant(values=values, space=kept, label=params_text(telling), study=study)


def union(variants: tuple[Variant, ...]) -> Space:
    """Returns each name once, with all that any variant may draw for it."""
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
