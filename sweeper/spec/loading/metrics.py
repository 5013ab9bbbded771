"""Reads the short ways to write `metrics` and `sweep.metric`, and refuses metrics that cannot work."""

import re
from typing import Any

from sweeper.errors import suggest
from sweeper.spec.loading.document import Document
from sweeper.spec.metrics import KINDS, LOSS_METRICS, METRICS, RESERVED_NAMES, Objective, direction_of
from sweeper.spec.objectives import OBJECTIVES, SFT
from sweeper.spec.settings import Measure, Spec


def settle(document: Document) -> None:
    """Rewrites `metrics`, `sweep.metric` and `sweep.limits` in the one form that `Spec` takes."""
    as_mapping(document)
    _split_objectives(document)
    limits = document.get("sweep", "limits")
    if isinstance(limits, dict):
        document.values["sweep"]["limits"] = {name: limit for name, limit in limits.items() if limit is not None}
    if isinstance(document.get("metrics"), dict):
        document.values["metrics"] = _entries_to_keep(document)


def _entries_to_keep(document: Document) -> dict[str, Any]:
    """Returns `metrics` without the entries that add nothing.

    A bare name means `{}`, but an empty value in `--set` removes the metric.
    """
    task = OBJECTIVES.get(str(document.get("train", "objective")), SFT)
    always_reported = (*LOSS_METRICS, *task.metrics)
    entries = {}
    for name, entry in document.values["metrics"].items():
        if entry is None:
            if ("metrics", name) in document.overridden:
                continue
            entry = {}
        if entry or name not in always_reported:
            entries[name] = entry
    return entries


def _split_objectives(document: Document) -> None:
    """Turns a list under `sweep.metric` into its first name and `sweep.other_metrics`."""
    names = document.get("sweep", "metric")
    if not names or not _is_list_of_names(names):
        return
    directions = document.get("sweep", "direction") or "auto"
    if not isinstance(directions, list):
        directions = [directions] * len(names)
    if len(set(names)) < len(names) or len(directions) != len(names):
        raise document.error(("sweep", "metric"), "list each objective once, and as many directions, or none.")
    others = dict(zip(names[1:], directions[1:], strict=True))
    document.values["sweep"] |= {"metric": names[0], "direction": directions[0], "other_metrics": others}


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def settle_directions(spec: Spec, document: Document) -> None:
    """Replaces each objective's `auto` direction with `minimize` or `maximize`."""
    first, *others = [_direction(spec, objective, document) for objective in spec.objectives]
    sweep = document.values.setdefault("sweep", {})
    sweep["direction"] = first
    sweep["other_metrics"] = dict(zip(spec.sweep.other_metrics, others, strict=True))


def _direction(spec: Spec, objective: Objective, document: Document) -> str:
    if objective.direction != "auto":
        return objective.direction
    name = objective.metric
    measure = spec.measures.get(name)
    direction: str | None
    if measure is None:
        section = "sweep"
        direction = direction_of(name)
    else:
        section = f"metrics.{name}"
        direction = measure.known_direction
    if direction is None:
        problem = f"is a higher or a lower {name} better? Set {section}.direction to maximize or minimize."
        raise document.error(("sweep", "metric"), problem)
    return direction


def as_mapping(document: Document) -> None:
    """Turns a name or a list of names under `metrics` into a mapping."""
    names = document.get("metrics")
    if isinstance(names, str):
        names = [names]
    if _is_list_of_names(names):
        document.values["metrics"] = {name: {} for name in names}


def check(spec: Spec, document: Document) -> None:
    """Refuses a metric that cannot be computed, an unknown name in `sweep`, and directions that disagree."""
    for name, measure in spec.metrics.items():
        if fault := _name_fault(name) or _settings_fault(name, measure):
            raise document.error(("metrics", name), f"metrics.{name} {fault}")
    _check_sweep_names(spec, document)
    metric = spec.sweep.metric
    if metric not in spec.metrics:
        return
    direction = spec.metrics[metric].direction
    if direction and spec.sweep.direction not in ("auto", direction):
        raise document.error(
            ("sweep", "direction"),
            f"sweep.direction is {spec.sweep.direction}, but metrics.{metric}.direction is {direction}. Remove one.",
        )


def _check_sweep_names(spec: Spec, document: Document) -> None:
    """Refuses an objective or a limit on a metric that the study does not have."""
    need_no_entry = [name for name, metric in METRICS.items() if metric.needs in ("losses", "answers")]
    known = [*spec.metrics, *spec.train.task.metrics, *need_no_entry]
    for name in (spec.sweep.metric, *spec.sweep.other_metrics, *spec.sweep.limits):
        if name not in known:
            hint = "Did you mean eval_loss?" if name == "loss" else suggest(name, known)
            setting = "limits" if name in spec.sweep.limits else "metric"
            raise document.error(
                ("sweep", setting), f"sweep.{setting} cannot be {name}. {hint} Or define it under metrics."
            )


def _name_fault(name: str) -> str | None:
    """Returns why a metric cannot have this name, or None if it can."""
    if name in RESERVED_NAMES:
        return "has a name that sweeper reports itself. Choose another."
    if not re.fullmatch(r"[^\s\"'\\.*=\x00-\x1f]{1,64}", name):
        return "needs a name of up to 64 characters, without spaces, quotes, dots, * or =."
    return None


def _settings_fault(name: str, measure: Measure) -> str | None:
    """Returns what is missing from a metric's entry or has no effect there, or None if it is right."""
    kind = measure.kind or name
    if measure.scorer:
        allowed = {"direction", "scorer", "timeout"}
        kind = "a scorer"
    elif measure.reward:
        allowed = {"direction", "reward", "timeout"}
        kind = "a reward function"
    elif kind not in KINDS:
        hint = suggest(name, KINDS)
        return f"is not a built-in metric. {hint} For a name of your own, add a kind or a scorer."
    elif METRICS[kind].needs == "data":
        allowed = {"direction", "kind", "data"}
    else:
        allowed = {"direction", "kind", "extract"}
        if METRICS[kind].runs_apart:
            allowed.add("timeout")
    if unused := measure.model_dump(exclude_defaults=True).keys() - allowed:
        return f"has {min(unused)}, which has no effect on {kind}. Remove it."
    if "data" in allowed and measure.data is None:
        return "needs data: the set to measure the loss on."
    return None
