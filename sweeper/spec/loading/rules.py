"""Refuses settings that are each valid but cannot work together, and inputs that do not exist.

The rules that hold only for the built-in trainer are in `trainer_rules.py`.
"""

import glob
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeper.errors import suggest
from sweeper.spec import classes
from sweeper.spec.inputs.adapters import ADAPTER_CONFIG, is_adapter
from sweeper.spec.inputs.held_out import EVAL_IS_NEEDED
from sweeper.spec.loading import paths, trainer_rules
from sweeper.spec.loading.document import Document, Key, dotted
from sweeper.spec.settings import SPLITS, HubSource, Model, Resources, Spec
from sweeper.spec.space import Space, contains, describe, size_of
from sweeper.wording import params_text

# Matches `{name}` in a script's arguments, but neither `{{name}}` nor a shell's `${name}`.
PLACEHOLDER = re.compile(r"(?<![$\{])\{([A-Za-z_][\w.-]*)\}(?!\})")


def check(spec: Spec, document: Document) -> None:
    """Checks the settings of one variant against one another."""
    if spec.kind.knows_training:
        trainer_rules.check(spec, document)
    else:
        _check_script(spec, document)
    for name, dimension in spec.space.items():
        if spec.sweep.sampler == "grid" and size_of(dimension) == math.inf:
            raise document.error(("search", name), f"a grid cannot cover search.{name}. Add a step, or list values.")
    if spec.sweep.learn_from and "auto" not in (spec.sweep.sampler, spec.sweep.pruner):
        raise document.error(("sweep", "learn_from"), "learn_from guides only auto. Set sampler or pruner to auto.")
    _check_device_count(spec.resources, document)
    _check_sharing(spec.resources, document)


def _check_sharing(resources: Resources, document: Document) -> None:
    if resources.trials_per_device not in ("auto", 1) and resources.devices_per_trial not in ("all", 1):
        raise document.error(
            ("resources", "trials_per_device"),
            f"only one-device trials share a GPU, but resources.devices_per_trial is {resources.devices_per_trial}. "
            "Remove one.",
        )


def _check_device_count(resources: Resources, document: Document) -> None:
    devices = resources.devices
    wanted = resources.devices_per_trial
    if devices in ("auto", "gpu") or wanted == "all":
        return
    if isinstance(devices, list):
        count = len(devices)
    else:
        _, _, cpu_ranks = devices.partition(":")
        count = int(cpu_ranks or 1)
    if wanted > count:
        raise document.error(
            ("resources", "devices_per_trial"),
            f"a trial needs {wanted} devices, but resources.devices names {count}. Add devices, or write all.",
        )


def check_start(spec: Spec, document: Document) -> None:
    """Checks that each point of `sweep.start_from` lies in the search space."""
    if spec.sweep.first_is_reference and not spec.sweep.start_from:
        raise document.error(("sweep", "first_is_reference"), "first_is_reference needs a point in sweep.start_from.")
    for index, point in enumerate(spec.sweep.start_from):
        key = ("sweep", "start_from", index)
        if spec.model:
            point = paths.settled_point(document, point, key)
        if fault := point_fault(spec, point):
            name, reason = fault
            raise document.error((*key, name), reason)


def point_fault(spec: Spec, point: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns a name of the point whose value cannot be tried, with the reason, or None if all can."""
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
    """Refuses `data.eval: null` in a new study.

    A study that has a folder may have begun with this spec. That is judged once its store is open.
    """
    if spec.data and spec.data.eval is None and not spec.folder.exists():
        raise document.error(("data", "eval"), EVAL_IS_NEEDED)


def check_inputs(spec: Spec, document: Document) -> None:
    """Checks that the classes, programs and local files that one variant names exist."""
    for name in ("sampler", "pruner"):
        if fault := class_fault(spec, name, document.folder):
            raise document.error(("sweep", name), fault)
    if spec.command is not None:
        _check_program(spec.command[0], document)
        return
    model, data = spec.built_in()
    _check_model_folders(model, document)
    for split in SPLITS:
        for source in data.sources(split):
            _check_source(source, ("data", split), document)
    for name, measure in spec.metrics.items():
        if measure.data is not None:
            _check_source(measure.data, ("metrics", name, "data"), document)


def _check_program(program: str, document: Document) -> None:
    if program in ("python", "torchrun", "accelerate") or "{" in program:
        return
    path = str(document.folder / program) if os.sep in program else program
    if not shutil.which(path):
        raise document.error(("command", 0), f"{program} is not a program on the PATH or in {document.folder}.")


def _check_model_folders(model: Model, document: Document) -> None:
    folder = Path(model.name)
    if model.name.startswith("/") and not ((folder / "config.json").is_file() or is_adapter(folder)):
        raise document.error(("model", "name"), f"{model.name} is not a model folder: it has no config.json.")
    adapter = model.adapter
    if adapter and adapter.startswith("/") and not Path(adapter, ADAPTER_CONFIG).is_file():
        raise document.error(("model", "adapter"), f"{adapter} is not an adapter's folder: it has no {ADAPTER_CONFIG}.")


def _check_source(source: str | HubSource, key: Key, document: Document) -> None:
    if isinstance(source, HubSource):
        if not source.hub.startswith("/"):  # it is on the Hub
            return
        source = source.hub
    if not Path(source).exists() and not glob.glob(source, recursive=True):  # noqa: PTH207
        hint = f"Paths here start from {document.base_of(key)}. For a Hub dataset, write {{hub: ID}}."
        raise document.error(key, f"{dotted(key)}: {source} does not exist. {hint}")


def class_fault(spec: Spec, name: str, folder: Path) -> str | None:
    """Returns why the `sampler` or the `pruner` cannot be built from its class, or None if it can."""
    setting = getattr(spec.sweep, name)
    if isinstance(setting, str):
        return None
    import optuna

    base = {"sampler": optuna.samplers.BaseSampler, "pruner": optuna.pruners.BasePruner}[name]
    stated = setting["class"]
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
    """Refuses the settings that a user's own script cannot use."""
    if spec.metrics:
        raise document.error(("metrics",), "metrics is for the built-in trainer. A script reports its own. Remove it.")
    if "progress" in spec.sweep.limits:
        raise document.error(("sweep", "limits", "progress"), "progress is not a metric, so it takes no limit.")
    for name, limit in spec.sweep.limits.items():
        if limit.is_relative:
            reason = "a script has no untuned model to measure from. Give a number."
            raise document.error(("sweep", "limits", name), reason)
    for name in ("model", "data", "train"):
        if document.get(name):
            raise document.error((name,), f"{name} cannot stand beside command, which replaces it. Remove one.")
    for name in sorted(
        spec.resources.model_fields_set - {"devices", "devices_per_trial", "trials_per_device", "slurm"}
    ):
        if getattr(spec.resources, name) != Resources.model_fields[name].default:
            raise document.error(("resources", name), f"resources.{name} has no effect on your own script. Remove it.")
    _check_placeholders(spec, document)


def _check_placeholders(spec: Spec, document: Document) -> None:
    known = [*spec.search, "trial", "trial_dir"]
    for index, argument in enumerate(spec.command or ()):
        for name in PLACEHOLDER.findall(argument):
            if name not in known:
                hint = f"{suggest(name, known)} For literal braces, write {{{{{name}}}}}.".strip()
                raise document.error(("command", index), f"{{{name}}} is not under search. {hint}")
