"""Settings that are each valid but cannot work together."""

import glob
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweeper.errors import suggest
from sweeper.spec import classes
from sweeper.spec.inputs.adapters import ADAPTER_CONFIG, is_adapter
from sweeper.spec.inputs.held_out import EVAL_IS_NEEDED
from sweeper.spec.loading import metrics, objectives, paths
from sweeper.spec.loading.diagnostics import problem
from sweeper.spec.loading.document import Document, Key, dotted
from sweeper.spec.settings import SPLITS, Data, HubSource, Spec, Train
from sweeper.spec.space import Range, Space, contains, describe, size_of
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.variants import LORA_SETTINGS
from sweeper.wording import params_text

PLACEHOLDER = re.compile(r"(?<![$\{])\{([A-Za-z_][\w.-]*)\}(?!\})")


def check(spec: Spec, document: Document) -> None:
    if spec.kind.knows_training:
        _check_built_in(spec, document)
    else:
        _check_script(spec, document)
    for name, dimension in spec.space.items():
        if spec.sweep.sampler == "grid" and size_of(dimension) == math.inf:
            raise document.error(("search", name), f"a grid cannot cover search.{name}. Add a step, or list values.")
    if spec.sweep.learn_from and "auto" not in (spec.sweep.sampler, spec.sweep.pruner):
        raise document.error(("sweep", "learn_from"), "learn_from guides only auto. Set sampler or pruner to auto.")
    devices, wanted = spec.resources.devices, spec.resources.devices_per_trial
    if devices not in ("auto", "gpu") and wanted != "all":
        count = len(devices) if isinstance(devices, list) else int(devices.partition(":")[2] or 1)
        if wanted > count:
            raise document.error(
                ("resources", "devices_per_trial"),
                f"a trial needs {wanted} devices, but resources.devices names {count}. Add devices, or write all.",
            )


def check_start(spec: Spec, document: Document) -> None:
    if spec.sweep.first_is_reference and not spec.sweep.start_from:
        raise document.error(("sweep", "first_is_reference"), "first_is_reference needs a point in sweep.start_from.")
    for index, point in enumerate(spec.sweep.start_from):
        key = ("sweep", "start_from", index)
        if fault := point_fault(spec, paths.settled_point(document, point, key) if spec.model else point):
            raise document.error((*key, fault[0]), fault[1])


def point_fault(spec: Spec, point: Mapping[str, Any]) -> tuple[str, str] | None:
    """A name of the point whose value cannot be tried, and why."""
    for name, value in point.items():
        if fault := _value_fault(spec.space, name, value):
            return name, fault
    if not any(variant.admits(point) for variant in spec.variants):
        return next(iter(point)), f"no variant of the search has {params_text(dict(point))}."
    return None


def _value_fault(space: Space, name: str, value: Any) -> str | None:
    if name not in space:
        return f"{name} is not searched in this study. {suggest(name, space)}".strip()
    if not contains(space[name], value):
        return f"{name}={value} is outside search.{name}: {describe(space[name])}. Widen the search first."
    return None


def check_eval_set(spec: Spec, document: Document) -> None:
    """A study that has a folder may have begun with this spec. That is judged once its store is open."""
    if spec.data and spec.data.eval is None and not spec.folder.exists():
        raise document.error(("data", "eval"), EVAL_IS_NEEDED)


def check_inputs(spec: Spec, document: Document) -> None:
    for name in ("sampler", "pruner"):
        if fault := class_fault(spec, name, document.folder):
            raise document.error(("sweep", name), fault)
    if spec.command is not None:
        program = spec.command[0]
        found = shutil.which(str(document.folder / program) if os.sep in program else program)
        if not found and program not in ("python", "torchrun", "accelerate") and "{" not in program:
            raise document.error(("command", 0), f"{program} is not a program on the PATH or in {document.folder}.")
        return
    model, data = spec.built_in()
    if model.name.startswith("/") and not (Path(model.name, "config.json").is_file() or is_adapter(Path(model.name))):
        raise document.error(("model", "name"), f"{model.name} is not a model folder: it has no config.json.")
    if (adapter := model.adapter) and adapter.startswith("/") and not Path(adapter, ADAPTER_CONFIG).is_file():
        raise document.error(("model", "adapter"), f"{adapter} is not an adapter's folder: it has no {ADAPTER_CONFIG}.")
    sources: list[tuple[Key, Any]] = [(("data", split), each) for split in SPLITS for each in data.sources(split)]
    for key, source in sources + [(("metrics", name, "data"), each.data) for name, each in spec.metrics.items()]:
        if isinstance(source, HubSource) and source.hub.startswith("/"):
            source = source.hub
        if isinstance(source, str) and not Path(source).exists() and not glob.glob(source, recursive=True):  # noqa: PTH207
            base = document.base_of(key)
            hint = f"Paths here start from {base}. For a Hub dataset, write {{hub: ID}}."
            raise document.error(key, f"{dotted(key)}: {source} does not exist. {hint}")


def class_fault(spec: Spec, name: str, folder: Path) -> str | None:
    """Why the sampler or the pruner cannot be built from its class, if it cannot."""
    if isinstance(setting := getattr(spec.sweep, name), str):
        return None
    import optuna

    base, stated = {"sampler": optuna.samplers.BaseSampler, "pruner": optuna.pruners.BasePruner}[name], setting["class"]
    try:
        kind = classes.find(stated, folder)
    except Exception as error:  # a user's module may raise anything
        return (
            f"sweep.{name}: {stated} cannot be imported from Python's path or {folder}: {type(error).__name__}: {error}"
        )
    if not (isinstance(kind, type) and issubclass(kind, base)):
        return f"sweep.{name}: {stated} is not a subclass of optuna.{name}s.{base.__name__}."
    try:
        classes.build(setting, folder)
    except Exception as error:
        return f"sweep.{name}: {stated} cannot be built with these args: {type(error).__name__}: {error}"
    return None


def _check_script(spec: Spec, document: Document) -> None:
    if spec.metrics:
        raise document.error(("metrics",), "metrics is for the built-in trainer. A script reports its own. Remove it.")
    for name in (name for name, limit in spec.sweep.limits.items() if limit.is_relative):
        raise document.error(("sweep", "limits", name), "a script has no untuned model to measure from. Give a number.")
    for name in ("model", "data", "train"):
        if document.get(name):
            raise document.error((name,), f"{name} cannot stand beside command, which replaces it. Remove one.")
    for name in sorted(spec.resources.model_fields_set - {"devices", "devices_per_trial", "slurm"}):
        if getattr(spec.resources, name) != type(spec.resources).model_fields[name].default:
            raise document.error(("resources", name), f"resources.{name} has no effect on your own script. Remove it.")
    for index, argument in enumerate(spec.command or ()):
        for name in PLACEHOLDER.findall(argument):
            if name not in (known := [*spec.search, "trial", "trial_dir"]):
                hint = f"{suggest(name, known)} For literal braces, write {{{{{name}}}}}.".strip()
                raise document.error(("command", index), f"{{{name}}} is not under search. {hint}")


def _check_built_in(spec: Spec, document: Document) -> None:
    if spec.model is None or spec.data is None:
        missing = "model.name" if spec.model is None else "data.train"
        raise document.error((missing.split(".")[0],), f"{missing} is required, unless command names your own script.")
    if spec.resumable:
        raise document.error(("resumable",), "resumable is for your own script. The built-in trainer always resumes.")
    objectives.check(spec, document)
    metrics.check(spec, document)
    _check_search(spec, document)
    if spec.train.task.rows != "labels":
        _check_data(spec, spec.data, document)
    if spec.train.method == "full":
        if spec.model.quantization not in ("auto", "none"):
            raise document.error(
                ("model", "quantization"),
                f"{spec.model.quantization} weights cannot be tuned in full. Set quantization: none or method: lora.",
            )
        for section in ("train", "search"):
            for name in LORA_SETTINGS:
                if document.get(section, name) is not None:
                    raise document.error((section, name), f"{name} has no effect with method: full. Remove it.")
    _check_length(spec, document)
    _check_sharding(spec, document)


def _check_length(spec: Spec, document: Document) -> None:
    section = "search" if "max_steps" in spec.search else "train"
    if section == "search" or spec.train.max_steps:
        if size_of(spec.space.get("batch_size", [1])) > 1:
            raise document.error(
                (section, "max_steps"),
                "max_steps beside a searched batch_size would give trials unequal data. Use epochs, or fix batch_size.",
            )
        if "epochs" in spec.search or spec.train.epochs != 1:
            raise document.error((section, "max_steps"), "max_steps replaces epochs. Remove one.")


def _check_search(spec: Spec, document: Document) -> None:
    for name, dimension in spec.space.items():
        key: Key = ("search", name)
        if name in spec.train.model_fields_set:
            raise document.error(
                key,
                f"{name} is both searched and fixed ({document.where(('train', name))}). Remove one; "
                f"--set search.{name}=null removes this one.",
            )
        if isinstance(dimension, Range) and isinstance(Train.model_fields[name].default, bool | str):
            raise document.error(key, f"search.{name} is not a number, so it takes a list of choices.")
        for value in (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension:
            try:
                Train.model_validate({name: value})
            except ValidationError as error:
                raise document.error(key, problem(error.errors()[0], key)) from None


def _check_data(spec: Spec, data: Data, document: Document) -> None:
    roles = {*data.columns, *(data.template or ())} - {"keep"}
    is_text = data.format == "text" or "text" in roles
    is_other = data.format not in ("auto", "bare", "text") or bool(roles - {"text"})
    if is_text and is_other:
        raise document.error(("data", "columns"), "text stands alone: it cannot be mixed with other roles or formats.")
    if is_text and data.system:
        raise document.error(("data", "system"), "plain text has no place for a system prompt. Remove data.system.")
    if data.too_long == "split" and is_other:
        raise document.error(("data", "too_long"), "too_long: split is for plain text only. Use truncate or drop.")
    if is_text and data.loss_on == "completion":
        raise document.error(("data", "loss_on"), "plain text has no completion. Set loss_on: all.")
    for name in spec.measures_of("answers") if is_text else ():
        key = ("metrics", name) if name in spec.metrics else ("sweep", "metric")
        raise document.error(
            key, f"{name if name in spec.metrics else spec.sweep.metric} needs prompts and answers, not plain text."
        )


def _check_sharding(spec: Spec, document: Document) -> None:
    def used(name: str) -> list[Any]:
        searched = spec.search.get(name)
        return searched if isinstance(searched, list) else [getattr(spec.train, name)]

    resources = spec.resources
    strategy = resources.parallelism
    if resources.offload not in ("none", *strategy.offloads):
        known = sorted(STRATEGIES.values(), key=lambda other: other.is_fsdp)
        needs = " or ".join(other.name for other in known if resources.offload in other.offloads)
        why = f"offload: {resources.offload} needs strategy {needs}, not {strategy.name}."
        raise document.error(("resources", "offload"), why)
    if resources.reuse_workers is True and not strategy.is_reusable(spec.train.method):
        why = "only LoRA under ddp or layers can reuse workers. Set reuse_workers: auto."
        raise document.error(("resources", "reuse_workers"), why)
    if not strategy.can_load(spec.built_in()[0].quantization):
        raise document.error(("model", "quantization"), f"{strategy.name} cannot shard int8 weights. Use nf4, or ddp.")
    key = ("resources", "strategy")
    if strategy.is_sharded and (others := set(used("optimizer")) - {"adamw_torch_fused", "adamw_torch"}):
        raise document.error(key, f"{strategy.name} cannot shard {min(others)}. Use adamw_torch.")
    if strategy.shards_weights and True in used("use_dora"):
        raise document.error(key, f"use_dora needs whole weights. Use ddp or zero2, not {strategy.name}.")
