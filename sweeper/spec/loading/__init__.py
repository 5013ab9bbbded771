"""Loads a file or a dict, with `--set`, into a `Spec`.

Its paths are then absolute, and every `auto` that does not depend on the machine has its value.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweeper.errors import InputError
from sweeper.spec.loading import defaults, launch_config, metrics, objectives, paths, rewards, rules, tables, variants
from sweeper.spec.loading import document as documents
from sweeper.spec.loading.diagnostics import explain
from sweeper.spec.loading.document import Document
from sweeper.spec.loading.other_tools import refuse_other_config
from sweeper.spec.loading.wandb_style import refuse_wandb_style
from sweeper.spec.settings import Spec

SpecSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]  # as for `--set`, or by dotted name

_MERGED_BY_KEY = (*Spec.model_fields, "sweep.generation", "resources.slurm")


def load_spec(source: SpecSource, overrides: Overrides = ()) -> Spec:
    """Returns the checked spec, or raises an `InputError` that names the file and the line."""
    return load_with_folder(source, overrides)[0]


def load_with_folder(source: SpecSource, overrides: Overrides = (), *, inputs: bool = True) -> tuple[Spec, Path]:
    """Returns the spec, and the folder that its script runs in. With `inputs`, the files that it names must exist."""
    document = _read(source, overrides)
    launch_config.apply(document)
    variants.settle(document)
    objectives.settle(document)
    rewards.settle(document)
    defaults.settle_ranges(document)

    written = _validate(document)
    variants.check(written, document)
    _for_each_variant(written, document, rules.check)
    rules.check_start(written, document)

    defaults.settle(written, document)
    paths.settle(written, document)
    spec = _validate(document)
    if inputs:
        rules.check_eval_set(spec, document)
        _for_each_variant(spec, document, rules.check_inputs)
    return spec, document.folder


def _read(source: SpecSource, overrides: Overrides) -> Document:
    """Returns what the user wrote, with the overrides applied and a name for the study."""
    if isinstance(source, Mapping):
        document = documents.from_mapping(tables.on_disk(source, source.get("output_dir")))
        default_name = "sweep"
    else:
        document = documents.from_file(Path(source))
        default_name = Path(source).stem
    refuse_other_config(document)
    for assignment in assignments(overrides, document.get("output_dir")):
        metrics.as_mapping(document)
        document.override(assignment)
    refuse_wandb_style(document)
    metrics.settle(document)
    defaults.drop_empty_sections(document.values)
    if document.get("study") is None:
        document.values["study"] = default_name
    return document


def _for_each_variant(spec: Spec, document: Document, check: Callable[[Spec, Document], None]) -> None:
    if spec.is_plain:  # the document is its one variant's
        check(spec, document)
        return
    for variant in spec.variants:
        variant_document = variants.document_of(spec, variant, document)
        try:
            check(_validate(variant_document), variant_document)
        except InputError as error:
            raise InputError(f"{error}\n  In the variant {variant.label}.") from None


def assignments(overrides: Overrides, output_dir: Any = None) -> list[str]:
    """Returns the overrides as `name=value`, as `--set` takes them. Rows in memory are written under `output_dir`."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    values = documents.plain(tables.on_disk(overrides, overrides.get("output_dir", output_dir)))
    texts = []
    for name, value in values.items():
        if isinstance(value, dict) and name in _MERGED_BY_KEY:  # one by one, so that the rest of the section stays
            texts += assignments({f"{name}.{key}": item for key, item in value.items()})
        else:
            texts.append(f"{name}={json.dumps(value, ensure_ascii=False, default=str)}")
    return texts


def as_written(spec: Spec) -> dict[str, Any]:
    """Returns the spec as a person would write it: without the defaults, which could clash with what is searched."""
    values = spec.model_dump(mode="json", exclude_defaults=True)
    values.get("resources", {}).pop("launch_config", None)  # already read into strategy and offload
    if "trials" in spec.sweep.model_fields_set:  # beside a budget, it counts only if it is written
        values.setdefault("sweep", {})["trials"] = spec.sweep.trials
    if spec.kind.knows_training:
        train = values.get("train", {}) | {"learning_rate": spec.train.learning_rate}
        if "beta" in spec.train.task.settings:  # its default, too, depends on the objective
            train["beta"] = spec.train.beta
        left_out = set(spec.search) - {"method"}
        if "method" in spec.space:  # each method has its default rate
            left_out.add("learning_rate")
        values["train"] = {name: value for name, value in train.items() if name not in left_out}
        has_class_weights = spec.train.class_weights != "none" or "class_weights" in spec.space
        if spec.sweep.metric != spec.train.task.default_metric or has_class_weights or not spec.is_plain:
            values.setdefault("sweep", {})["metric"] = spec.sweep.metric
    return values


def _validate(document: Document) -> Spec:
    try:
        return Spec.model_validate(document.values)
    except ValidationError as error:
        raise explain(error, document) from None
