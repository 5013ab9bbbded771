"""The `metrics` section: the ways to write it, and what cannot work."""

import re

from sweeper.errors import suggest
from sweeper.spec.loading.document import Document
from sweeper.spec.metrics import KINDS, LOSS_METRICS, METRICS, RESERVED_NAMES, Objective, direction_of
from sweeper.spec.objectives import OBJECTIVES, SFT
from sweeper.spec.settings import Measure, Spec


def settle(document: Document) -> None:
    """A bare name means `{}`, but an empty value in `--set` removes the metric."""
    as_mapping(document)
    _take_list_apart(document)
    if isinstance(limits := document.get("sweep", "limits"), dict):
        document.values["sweep"]["limits"] = {name: limit for name, limit in limits.items() if limit is not None}
    if isinstance(written := document.get("metrics"), dict):
        removed = {name for name in written if written[name] is None and ("metrics", name) in document.overridden}
        named = {
            name: dict[str, object]() if entry is None else entry
            for name, entry in written.items()
            if name not in removed
        }
        always = *LOSS_METRICS, *OBJECTIVES.get(str(document.get("train", "objective")), SFT).metrics
        document.values["metrics"] = {name: named[name] for name in named if named[name] or name not in always}


def _take_list_apart(document: Document) -> None:
    names, given = document.get("sweep", "metric"), document.get("sweep", "direction") or "auto"
    if isinstance(names, list) and names and all(isinstance(name, str) for name in names):
        directions = given if isinstance(given, list) else [given] * len(names)
        if len(set(names)) < len(names) or len(directions) != len(names):
            raise document.error(("sweep", "metric"), "list each objective once, and as many directions, or none.")
        others = dict(zip(names[1:], directions[1:], strict=True))
        document.values["sweep"] |= {"metric": names[0], "direction": directions[0], "other_metrics": others}


def settle_directions(spec: Spec, document: Document) -> None:
    def settled(objective: Objective) -> str:
        own, name = spec.measures.get(objective.metric), objective.metric
        usual = own.direction or (own.kind and direction_of(own.kind)) if own else direction_of(name)
        if found := usual if objective.direction == "auto" else objective.direction:
            return found
        setting = f"metrics.{name}" if own else "sweep"
        problem = f"is a higher or a lower {name} better? Set {setting}.direction to maximize or minimize."
        raise document.error(("sweep", "metric"), problem)

    first, *others = map(settled, spec.objectives)
    sweep = document.values.setdefault("sweep", {})
    sweep |= {"direction": first, "other_metrics": dict(zip(spec.sweep.other_metrics, others, strict=True))}


def as_mapping(document: Document) -> None:
    written = document.get("metrics")
    names = [written] if isinstance(written, str) else written
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        document.values["metrics"] = {name: {} for name in names}


def check(spec: Spec, document: Document) -> None:
    for name, measure in spec.metrics.items():
        if fault := _fault(name, measure):
            raise document.error(("metrics", name), f"metrics.{name} {fault}")
    metric, usual = spec.sweep.metric, (name for name in METRICS if METRICS[name].needs in ("losses", "answers"))
    known = [*spec.metrics, *spec.train.task.metrics, *usual]
    for name in (metric, *spec.sweep.other_metrics, *spec.sweep.limits):
        if name not in known:
            hint = "Did you mean eval_loss?" if name == "loss" else suggest(name, known)
            setting = "limits" if name in spec.sweep.limits else "metric"
            raise document.error(
                ("sweep", setting), f"sweep.{setting} cannot be {name}. {hint} Or define it under metrics."
            )
    own = spec.metrics[metric].direction if metric in spec.metrics else None
    if own and spec.sweep.direction not in ("auto", own):
        problem = f"sweep.direction is {spec.sweep.direction}, but metrics.{metric}.direction is {own}. Remove one."
        raise document.error(("sweep", "direction"), problem)


def _fault(name: str, measure: Measure) -> str | None:
    kind, given = measure.kind or name, measure.model_dump(exclude_defaults=True)
    if name in RESERVED_NAMES:
        return "has a name that sweeper reports itself. Choose another."
    if not re.fullmatch(r"[^\s\"'\\.*=\x00-\x1f]{1,64}", name):
        return "needs a name of up to 64 characters, without spaces, quotes, dots, * or =."
    if measure.scorer:
        allowed, what = {"scorer", "timeout"}, "a scorer"
    elif kind not in KINDS:
        hint = suggest(name, KINDS)
        return f"is not a built-in metric. {hint} For a name of your own, add a kind or a scorer."
    else:
        allowed, what = {"kind", "data" if METRICS[kind].needs == "data" else "extract"}, kind
    if others := sorted(set(given) - {*allowed, "direction"}):
        return f"has {others[0]}, which has no effect on {what}. Remove it."
    if "data" in allowed and measure.data is None:
        return "needs data: the set to measure the loss on."
    return None
