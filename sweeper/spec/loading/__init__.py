"""A file or a dict, plus `--set`, to a `Spec` with absolute paths and every machine-independent `auto` settled."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweeper.errors import InputError
from sweeper.spec.loading import document as documents
from sweeper.spec.loading import launch_config, metrics, objectives, paths, rules, tables, variants
from sweeper.spec.loading.diagnostics import SECTIONS, explain
from sweeper.spec.loading.document import Document
from sweeper.spec.loading.other_tools import refuse_foreign
from sweeper.spec.settings import Spec, Train

SpecSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]  # as for `--set`, or by dotted name


def load_spec(source: SpecSource, overrides: Overrides = ()) -> Spec:
    return load_with_folder(source, overrides)[0]


def load_with_folder(source: SpecSource, overrides: Overrides = (), *, inputs: bool = True) -> tuple[Spec, Path]:
    """The spec, and the folder that its script runs in. With `inputs`, the files that it names must exist."""
    if isinstance(source, Mapping):
        document = documents.from_mapping(tables.on_disk(source, source.get("output_dir")))
    else:
        document = documents.from_file(Path(source))
    refuse_foreign(document)
    for assignment in assignments(overrides, document.get("output_dir")):
        metrics.as_mapping(document)
        document.override(assignment)
    metrics.settle(document)
    _drop_empty_sections(document.values)
    if document.get("study") is None:
        document.values["study"] = "sweep" if isinstance(source, Mapping) else Path(source).stem
    launch_config.apply(document)
    variants.settle(document)
    objectives.settle(document)
    _settle_ranges(document)
    written = _validate(document)
    variants.check(written, document)
    _for_each_variant(written, document, rules.check)
    rules.check_start(written, document)
    _settle_defaults(written, document)
    paths.settle(written, document)
    spec = _validate(document)
    if inputs:
        rules.check_eval_set(spec, document)
        _for_each_variant(spec, document, rules.check_inputs)
    return spec, document.folder


def _for_each_variant(spec: Spec, document: Document, check: Callable[[Spec, Document], None]) -> None:
    if spec.is_plain:  # the document is its one variant's
        return check(spec, document)
    for variant in spec.variants:
        own = variants.document_of(spec, variant, document)
        try:
            check(_validate(own), own)
        except InputError as error:
            raise InputError(f"{error}\n  In the variant {variant.label}.") from None


def assignments(overrides: Overrides, output_dir: Any = None) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    found = []
    for name, value in documents.plain(tables.on_disk(overrides, overrides.get("output_dir", output_dir))).items():
        if isinstance(value, dict) and name in (*Spec.model_fields, "sweep.generation", "resources.slurm"):
            found += assignments({f"{name}.{key}": item for key, item in value.items()})  # the rest of it stays
        else:
            found.append(f"{name}={json.dumps(value, ensure_ascii=False, default=str)}")
    return found


def as_written(spec: Spec) -> dict[str, Any]:
    """The spec as a person would write it: without the defaults, which could clash with what is searched."""
    values = spec.model_dump(mode="json", exclude_defaults=True)
    values.get("resources", {}).pop("launch_config", None)  # already read into strategy and offload
    if "trials" in spec.sweep.model_fields_set:  # beside a budget, it counts only if it is written
        values.setdefault("sweep", {})["trials"] = spec.sweep.trials
    if spec.kind.knows_training:
        train = values.get("train", {}) | {"learning_rate": spec.train.learning_rate}
        left_out = {*spec.search, *["learning_rate"] * ("method" in spec.space)} - {"method"}
        values["train"] = {name: value for name, value in train.items() if name not in left_out}
        if spec.sweep.metric != spec.train.task.default_metric or not spec.is_plain:
            values.setdefault("sweep", {})["metric"] = spec.sweep.metric
    return values


def _validate(document: Document) -> Spec:
    try:
        return Spec.model_validate(document.values)
    except ValidationError as error:
        raise explain(error, document) from None


def _drop_empty_sections(values: dict[str, Any]) -> None:
    """`train:` with nothing under it means the defaults. An empty `search` entry is how `--set` removes one."""
    containers = {key[-1] for key in SECTIONS if key} | {"search", "columns", "added_tokens", "start_from", "tags"}
    containers |= {"chat_template_args", "learn_from", "metrics", "limits"}
    containers -= {"eval", "test"}  # null asks for no such set
    for name, value in list(values.items()):
        if isinstance(value, dict):
            drop = [key for key, item in value.items() if item is None and (name == "search" or key in containers)]
            values[name] = {key: item for key, item in value.items() if key not in drop}
        elif value is None and name in containers:
            del values[name]


def _settle_ranges(document: Document) -> None:
    for name, dimension in (entry for _, space in variants.spaces(document) for entry in space.items()):
        if isinstance(dimension, dict) and "one_of" not in dimension and dimension.get("integer") is None:
            if name in Train.model_fields and name != "lora_alpha":
                dimension["integer"] = Train.model_fields[name].annotation is int or name == "max_steps"
            else:
                dimension["integer"] = all(
                    isinstance(dimension.get(part) or 0, int) for part in ("low", "high", "step")
                )
                dimension["integer"] &= not isinstance(dimension.get("low"), float)


def _settle_defaults(spec: Spec, document: Document) -> None:
    values = document.values
    metrics.settle_directions(spec, document)
    if not spec.kind.knows_training:
        return
    if spec.built_in()[0].quantization == "auto" and spec.is_plain:  # else each variant settles it
        values["model"]["quantization"] = "nf4" if spec.train.method == "lora" else "none"
    if (rate := spec.train.task.learning_rate(spec.train.method)) != spec.train.learning_rate:
        values["train"].setdefault("learning_rate", rate)
    for _, space in variants.spaces(document):
        for name in space.keys() & Train.model_fields.keys():
            if isinstance(space[name], list):  # "1e-4" in quotes and 1e-4 are the same choice
                space[name] = [getattr(Train.model_validate({name: choice}), name) for choice in space[name]]
    for index, point in enumerate(spec.sweep.start_from):
        values["sweep"]["start_from"][index] = paths.settled_point(document, point, ("sweep", "start_from"))
