"""Advises a wider range for a hyperparameter whose best value lies at the edge of what was searched."""

import json
import math
import shlex
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from sweeper.results.advice.trend import improves_towards
from sweeper.search.budget import Ledger
from sweeper.spec.settings import Spec, Train
from sweeper.spec.space import Dimension, OneOf, Range, is_ordered
from sweeper.spec.variants import Variant
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.wording import value_text

EDGE = 0.05  # of a range
MORE_TRIALS = 8
MORE_BUDGET = 1.5  # times the present one

Written = list[Any] | dict[str, Any]  # choices or a range, as a spec has them


def about(
    study: StudyRecord,
    argument: str,
    trials: Sequence[TrialRecord],
    winner: TrialRecord,
    as_good: Sequence[TrialRecord],
) -> list[str]:
    """Returns a line for each range to widen, with the command that does it.

    `argument` names the study in a command. `as_good` are the winner and the trials that did as well.
    """
    spec = study.spec
    variant = spec.variant(winner.variant)
    as_good = [trial for trial in as_good if trial.variant == variant.key]
    siblings = [trial for trial in trials if trial.variant == variant.key]
    lines = []
    for name, dimension in variant.space.items():
        if name in variant.values:
            continue
        wider = _wider_for_all(name, dimension, winner, as_good)
        if wider is None or not _is_allowed(spec, name, wider):
            continue
        if not improves_towards(spec, siblings, name, dimension, winner.params[name]):
            continue
        written = json.dumps(wider).replace('"', "")
        override = shlex.quote(f"search.{_place_in_search(spec, variant, name)}={written}")
        lines.append(
            f"{name}={value_text(winner.params[name])} is at the edge of its range, and scores improve towards it. "
            f"With {name}: {written} under search, more trials would look further: "
            f"sweeper resume {argument} {_flags_to_extend(study, trials)} --set {override}"
        )
    return lines


def _wider_for_all(
    name: str, dimension: Dimension, winner: TrialRecord, as_good: Sequence[TrialRecord]
) -> Written | None:
    """Returns the wider dimension, if the winner and all that did as well lie at the same edge.

    A trial away from the edge that did as well shows that the edge is not what won.
    """
    if any(name not in trial.params for trial in as_good):
        return None
    wider = _widened(dimension, winner.params[name])
    if all(_widened(dimension, trial.params[name]) == wider for trial in as_good):
        return wider
    return None


def _widened(dimension: Dimension, value: Any) -> Written | None:
    """Returns the dimension as it should be written, if `value` is at an end that can move."""
    if isinstance(dimension, Range):
        return _widened_range(dimension, value)
    return _widened_choices(dimension, value)


def _widened_choices(choices: list[Any], value: Any) -> list[Any] | None:
    if len(choices) < 3 or not is_ordered(choices):  # of two choices, either is an edge
        return None
    choices = sorted(choices)
    if value == choices[-1] and value > 0:
        if isinstance(value, float) and _passes_one(value, value * 2):
            return None
        return [*choices, value * 2]
    lowest = choices[0]
    half = lowest // 2 if isinstance(lowest, int) else lowest / 2
    if value == lowest and half > 0:
        return [half, *choices]
    return None


def _widened_range(span: Range, value: float) -> dict[str, Any] | None:
    if span.size() < 3 or not span.low <= value <= span.high:
        return None
    position = _position(span, value)
    if position >= 1 - EDGE:
        return _with_higher_end(span)
    if position <= EDGE:
        return _with_lower_start(span)
    return None


def _position(span: Range, value: float) -> float:
    """Returns where the value lies on the range's own scale, from 0 to 1."""
    if span.log:
        return math.log(value / span.low) / math.log(span.high / span.low)
    return (value - span.low) / (span.high - span.low)


def _with_higher_end(span: Range) -> dict[str, Any] | None:
    if span.log:
        high = span.high * 4
    else:
        high = 2 * span.high - span.low
    if _passes_one(span.high, high):
        return None
    return _written_range(span, span.low, high)


def _with_lower_start(span: Range) -> dict[str, Any] | None:
    if span.low <= 0 or span.step is not None:
        return None
    if not span.integer:
        return _written_range(span, span.low / 4, span.high)
    if span.low == 1:
        return None
    return _written_range(span, max(1, span.low // 4), span.high)


def _passes_one(old_end: float, new_end: float) -> bool:
    """Tells whether the end would move past 1. It must not: the hyperparameter may be a share or a decay."""
    return old_end <= 1 < new_end


def _written_range(span: Range, low: float, high: float) -> dict[str, Any]:
    ends: dict[str, Any]
    if span.integer:
        ends = {"low": int(low), "high": int(high)}
    else:
        ends = {"low": float(f"{low:.12g}"), "high": float(f"{high:.12g}")}
    return ends | span.model_dump(include={"log", "step"}, exclude_defaults=True)


def _is_allowed(spec: Spec, name: str, wider: Written) -> bool:
    """Tells whether the setting takes the new values. Nothing is known of what a script takes."""
    if not spec.kind.knows_training:
        return True
    values = wider
    if isinstance(wider, dict):
        values = [wider["low"], wider["high"]]
    try:
        for value in values:
            Train.model_validate({name: value})
    except ValidationError:
        return False
    return True


def _place_in_search(spec: Spec, variant: Variant, name: str) -> str:
    """Returns the dotted name under `search` at which that variant's range or choices are written."""
    for group, searched in spec.search.items():
        if isinstance(searched, OneOf) and name in searched.one_of[variant.values[group]]:
            return f"{group}.one_of.{variant.values[group]}.{name}"
    return name


def _flags_to_extend(study: StudyRecord, trials: Sequence[TrialRecord]) -> str:
    """Returns the flags of `resume` that leave room for more trials."""
    flags = []
    if study.asked < math.inf:
        flags.append(f"--trials {max(len(trials), int(study.target)) + MORE_TRIALS}")
    ledger = Ledger(study.budget, trials)
    if ledger.total is None:
        return " ".join(flags)
    if ledger.counts_time:
        two_trials = 2 * (ledger.pace() or 0)
        hours = MORE_BUDGET * max(ledger.total, ledger.spent, two_trials)
        flags.append(f"--budget {math.ceil(hours * 60)}m")
    else:
        full_trials = MORE_BUDGET * max(ledger.total, ledger.spent, 2)
        flags.append(f"--budget {math.ceil(full_trials)}")
    return " ".join(flags)
