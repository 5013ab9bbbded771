"""A study's variants: each choice of a `one_of`, times each searched setting of the model, data or method.

Every study has variants. A plain study, which searches none of those, has exactly one. This is the only module that
turns a study's settings into a variant's.
"""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sweeper.spec.space import Dimension, OneOf, Range, Space, contains, is_ordered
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
    """Holds a model, its data and its fixed settings."""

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
        search = _without(self.space, self.values)
        return variant_spec(self.study, self._sections() | {"search": search})

    def _sections(self) -> dict[str, Any]:
        """Returns `model`, `data` and `train` with this variant's values, and the defaults that follow from those."""
        study = self.study
        sections = self._written_sections()
        method = sections["train"]["method"]
        if "method" in self.values:
            sections["train"]["learning_rate"] = study.train.task.learning_rate(method)
        if method == "full":
            sections["train"] = _without(sections["train"], LORA_SETTINGS)
        if sections["model"]["quantization"] == "auto":
            sections["model"]["quantization"] = default_quantization(method)
        return {name: getattr(study, name).model_validate(values) for name, values in sections.items()}

    def _written_sections(self) -> dict[str, Any]:
        """Returns the study's `model`, `data` and `train` as plain values, with this variant's put in."""
        sections = self.study.model_dump(include={"model", "data", "train"})
        for name, value in self.values.items():
            section, _, setting = name.rpartition(".")
            if section:
                sections[section][setting] = value
            elif name in sections["train"]:  # any other is the name of a `one_of`
                sections["train"][name] = value
        return sections

    def admits(self, point: Mapping[str, Any]) -> bool:
        """Tells whether the point lies in this variant's space. It may leave names out."""
        return all(name in self.space and contains(self.space[name], value) for name, value in point.items())


def default_quantization(method: str) -> str:
    """Returns what `model.quantization: auto` means for a `train.method`."""
    return "nf4" if method == "lora" else "none"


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
    space, of_choices = _spaces_of_choice(study, choices)
    space |= of_choices
    listed = {name: given for name, given in space.items() if sets_apart(study, name) and isinstance(given, list)}
    implied = {name for name in listed if name in of_choices and len(listed[name]) <= 1}  # by the choice's name
    for combination in itertools.product(*listed.values()):
        values = dict(zip(listed, combination, strict=True))
        unused = set()
        if _tunes_in_full(study, values) and not study.is_plain:
            unused = set(LORA_SETTINGS) - of_choices.keys()  # they are searched for the variants that tune adapters
        values = _without(values, unused)
        fixed = {name: [value] for name, value in values.items()}
        label = params_text(_without(values, implied))
        yield Variant(values=values, space=_without(space, unused) | fixed, label=label, study=study)


def _spaces_of_choice(study: "Spec", choices: Mapping[str, str]) -> tuple[Space, Space]:
    """Returns the search with each `one_of` narrowed to its choice, and what is written under those choices."""
    narrowed: Space = {}
    of_choices: Space = {}
    for name, searched in study.search.items():
        if isinstance(searched, OneOf):
            narrowed[name] = [choices[name]]
            of_choices |= searched.one_of[choices[name]]
        else:
            narrowed[name] = searched
    return narrowed, of_choices


def _tunes_in_full(study: "Spec", values: Mapping[str, Any]) -> bool:
    return study.kind.knows_training and values.get("method", study.train.method) == "full"


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def union(variants: tuple[Variant, ...]) -> Space:
    """Returns each name once, with all that any variant may draw for it."""
    if len(variants) == 1:
        return variants[0].space
    by_name: dict[str, list[Dimension]] = {}
    for variant in variants:
        for name, dimension in variant.space.items():
            by_name.setdefault(name, []).append(dimension)
    return {name: _covering(dimensions) for name, dimensions in by_name.items()}


def _covering(dimensions: list[Dimension]) -> Dimension:
    """Returns one dimension that spans all of these."""
    if all(dimension == dimensions[0] for dimension in dimensions):
        return dimensions[0]
    ranges = []
    values: list[Any] = []  # the choices, and the ends of the ranges
    for dimension in dimensions:
        if isinstance(dimension, Range):
            ranges.append(dimension)
            values += [dimension.low, dimension.high]
        else:
            values += dimension
    if ranges and is_ordered(values):
        return _covering_range(ranges, values)
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _covering_range(ranges: list[Range], values: list[float]) -> Range:
    is_whole = all(part.integer for part in ranges) and not any(value % 1 for value in values)
    is_log = any(part.log for part in ranges) and min(values) > 0
    return Range(low=min(values), high=max(values), log=is_log, integer=is_whole)
