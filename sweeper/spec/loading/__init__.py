"""A file or a dict, plus `--set`, to a `Spec` with absolute paths and every machine-independent `auto` settled."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweeper.spec import adapters, chat_templates
from sweeper.spec.loading import document as documents
from sweeper.spec.loading import launch_config, metrics, objectives, rules
from sweeper.spec.loading.diagnostics import SECTIONS, explain
from sweeper.spec.loading.document import Document
from sweeper.spec.metrics import direction_of
from sweeper.spec.settings import SPLITS, HubSource, Spec, Train

SpecSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]  # as for `--set`, or by dotted name


def load_spec(source: SpecSource, overrides: Overrides = ()) -> Spec:
    return load_with_folder(source, overrides)[0]


def load_with_folder(source: SpecSource, overrides: Overrides = (), *, inputs: bool = True) -> tuple[Spec, Path]:
    """The spec, and the folder that its script runs in. With `inputs`, the files that it names must exist."""
    document = documents.from_mapping(source) if isinstance(source, Mapping) else documents.from_file(Path(source))
    for assignment in assignments(overrides):
        metrics.as_mapping(document)
        document.override(assignment)
    metrics.settle(document)
    _drop_empty_sections(document.values)
    if document.get("study") is None:
        document.values["study"] = "sweep" if isinstance(source, Mapping) else Path(source).stem
    launch_config.apply(document)
    objectives.settle(document)
    _settle_ranges(document)
    written = _validate(document)
    rules.check(written, document)
    _settle_defaults(written, document)
    _settle_paths(written, document)
    spec = _validate(document)
    if inputs:
        rules.check_inputs(spec, document)
    return spec, document.folder


def assignments(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    found = []
    for name, value in documents.plain(overrides).items():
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
        values["train"] = {name: value for name, value in train.items() if name not in spec.search}
        if spec.sweep.metric != spec.train.task.default_metric:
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
    containers |= {"chat_template_args", "learn_from", "metrics"}
    for name, value in list(values.items()):
        if isinstance(value, dict):
            drop = [key for key, item in value.items() if item is None and (name == "search" or key in containers)]
            values[name] = {key: item for key, item in value.items() if key not in drop}
        elif value is None and name in containers:
            del values[name]


def _settle_ranges(document: Document) -> None:
    search = document.get("search")
    for name, dimension in search.items() if isinstance(search, dict) else ():
        if isinstance(dimension, dict) and dimension.get("integer") is None:
            if name in Train.model_fields and name != "lora_alpha":
                dimension["integer"] = Train.model_fields[name].annotation is int or name == "max_steps"
            else:
                dimension["integer"] = all(
                    isinstance(dimension.get(part) or 0, int) for part in ("low", "high", "step")
                )
                dimension["integer"] &= not isinstance(dimension.get("low"), float)


def _settle_defaults(spec: Spec, document: Document) -> None:
    values = document.values
    if spec.sweep.direction == "auto":
        own = spec.measures.get(spec.sweep.metric)
        direction = own.direction or (own.kind and direction_of(own.kind)) if own else direction_of(spec.sweep.metric)
        if direction is None:
            setting = f"metrics.{spec.sweep.metric}" if own else "sweep"
            raise document.error(
                ("sweep", "metric"),
                f"is a higher or a lower {spec.sweep.metric} better? Set {setting}.direction to maximize or minimize.",
            )
        values.setdefault("sweep", {})["direction"] = direction
    if not spec.kind.knows_training:
        return
    if spec.built_in()[0].quantization == "auto":
        values["model"]["quantization"] = "nf4" if spec.train.method == "lora" else "none"
    if (rate := spec.train.task.learning_rate(spec.train.method)) != spec.train.learning_rate:
        values["train"].setdefault("learning_rate", rate)
    for name, dimension in spec.search.items():
        if isinstance(dimension, list):  # "1e-4" in quotes and 1e-4 are the same choice
            values["search"][name] = [getattr(Train.model_validate({name: choice}), name) for choice in dimension]


def _settle_paths(spec: Spec, document: Document) -> None:
    def absolute(path: str, *key: str) -> Path:
        return Path(os.path.normpath(document.base_of(key) / Path(path).expanduser()))

    def settled(source: str | HubSource, *key: str) -> Any:
        if isinstance(source, str):
            return str(absolute(source, *key))
        folder = absolute(source.hub, *key, "hub")
        return source.model_dump() | ({"hub": str(folder)} if folder.is_dir() else {})

    values = document.values
    values["output_dir"] = os.path.normpath(Path(spec.output_dir).expanduser().absolute())
    if not spec.kind.knows_training:
        return
    model, data = spec.built_in()
    for name in SPLITS:
        if sources := [settled(source, "data", name) for source in data.sources(name)]:
            values["data"][name] = sources if len(sources) > 1 else sources[0]
    for name, measure in spec.metrics.items():
        if measure.data is not None:
            values["metrics"][name]["data"] = settled(measure.data, "metrics", name, "data")
        # One that the file names stays relative, so that it follows a project that is moved.
        if measure.scorer and document.is_overridden(("metrics", name, "scorer")):
            values["metrics"][name]["scorer"] = measure.scorer_from(Path.cwd())
    for name in ("name", "adapter"):
        if (given := getattr(model, name)) is not None:
            folder = absolute(given, "model", name)
            values["model"][name] = str(folder) if given.startswith((".", "/", "~")) or folder.is_dir() else given
    if adapters.is_adapter(folder := Path(values["model"]["name"])):
        values["model"] |= adapters.as_base_and_adapter(model, str(folder), folder)
    if (template := model.chat_template) and "{" not in template:
        path = absolute(template, "model", "chat_template")
        if path.is_file():
            values["model"]["chat_template"] = documents.read_text(path)
        elif template not in (names := chat_templates.names()):
            near = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(template.lower(), names, n=1))
            raise document.error(
                ("model", "chat_template"),
                f"{path} does not exist. Give a file, Jinja text, or a name such as chatml, llama3 or qwen3.{near}",
            )
