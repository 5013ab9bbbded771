"""Reasons to doubt the winner, and signs that a better recipe lies outside what was searched."""

import json
import math
import shlex
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.results.trend import improves_towards
from sweeper.search.budget import Ledger
from sweeper.search.trials import curve
from sweeper.spec.settings import Spec, Train
from sweeper.spec.space import Dimension, OneOf, Range, is_ordered
from sweeper.spec.variants import Variant
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import past_limit, scores_of
from sweeper.wording import score_text, value_text

EDGE = 0.05  # of a range
NOTICEABLE, MARKED = 0.01, 0.05  # of a score
LATE_SHARE = 1 / 3  # of all its gain: most trials gain far less in their second half
MORE_TRIALS = 8
LESS_LIKELY = 0.1  # a rise in the loss per token: this share of it, and at least this much


def about(
    study: StudyRecord, argument: str, trials: Sequence[TrialRecord], winner: TrialRecord, tied: Sequence[int]
) -> list[str]:
    """`argument` names the study in a command. Where the winner is in doubt, nothing is inferred from its values."""
    if doubts := _doubts(study, argument, trials, winner):
        return doubts
    complete = (trial for trial in trials if trial.state == "complete")
    equals = [trial for trial in complete if trial.number in tied or _is_close(trial, winner)]
    return _edges(study, f"{argument} {_more(study, trials)}", trials, winner, equals) + _about_its_curve(
        study, argument, winner
    )


def _is_close(trial: TrialRecord, winner: TrialRecord) -> bool:
    return math.isclose(trial.value or 0.0, winner.value or 0.0, rel_tol=NOTICEABLE)


def _doubts(study: StudyRecord, argument: str, trials: Sequence[TrialRecord], winner: TrialRecord) -> list[str]:
    spec, lines = study.spec, []
    metric, objective, own = spec.sweep.metric, spec.objective, winner.value or 0.0
    baseline = study.variant(winner.variant).baseline or {}
    if (untuned := baseline.get(metric)) is not None and objective.better(untuned, own):
        lines.append(
            f"The winner is worse than the untuned model: {metric} {score_text(own)} against {score_text(untuned)}. "
            "Check the targets with sweeper data, and search lower learning rates."
        )
    before, after = baseline.get("eval_loss"), scores_of(winner).get("eval_loss")
    if spec.train.task.needs_reference and before and after and after - before > LESS_LIKELY * max(before, 1):
        lines.append(
            "The winner's chosen answers became much less likely than under the untuned model: eval_loss "
            f"{score_text(after)} against {score_text(before)}. It may win only by pushing the rejected ones down "
            f"further. Read its answers with sweeper samples {argument}, and try a lower learning rate or another beta."
        )
    retried = {trial.retry_of for trial in trials}
    pruned = [trial for trial in trials if trial.state == "pruned" and trial.number not in retried]
    pruned = [trial for trial in pruned if not past_limit(study, trial)]
    best = min(pruned, key=lambda trial: objective.cost(trial.value or 0.0), default=None)
    if best and best.value is not None and objective.better(best.value, own) and not _is_close(best, winner):
        lines.append(
            f"Trial {best.number} had a better {metric} than the winner when it was pruned: {score_text(best.value)}. "
            f"To run it to its end: sweeper retry {argument} {best.number} && sweeper resume {argument}"
        )
    if not spec.kind.knows_training and winner.reason is None and winner.progress < NEARLY_DONE:
        lines.append(
            f"The winner ended early: its script exited at {winner.progress:.0%}. Unless it meant to, run it again: "
            f"sweeper retry {argument} {winner.number} && sweeper resume {argument}"
        )
    return lines


def _more(study: StudyRecord, trials: Sequence[TrialRecord]) -> str:
    """The flags that extend the study."""
    flags = [f"--trials {max(len(trials), int(study.target)) + MORE_TRIALS}"] if study.asked < math.inf else []
    if (ledger := Ledger(study.budget, trials)).total is not None:
        total = 1.5 * max(ledger.total, ledger.spent, 2 * (ledger.pace() or 0) if ledger.counts_time else 2)
        flags.append(f"--budget {math.ceil(total * 60)}m" if ledger.counts_time else f"--budget {math.ceil(total)}")
    return " ".join(flags)


def _edges(
    study: StudyRecord, extended: str, trials: Sequence[TrialRecord], winner: TrialRecord, equals: Sequence[TrialRecord]
) -> list[str]:
    """A trial away from the edge that did as well shows that the edge is not what won."""
    spec, lines = study.spec, []
    variant = spec.variant(winner.variant)
    equals = [trial for trial in equals if trial.variant == variant.key]
    siblings = [trial for trial in trials if trial.variant == variant.key]
    for name, dimension in variant.space.items():
        if name in variant.values or not all(name in trial.params for trial in equals):
            continue
        place = _place_in_search(spec, variant, name)
        wider = _widened(dimension, winner.params[name])
        if (
            wider
            and _is_allowed(spec, name, wider)
            and all(_widened(dimension, t.params[name]) == wider for t in equals)
            and improves_towards(spec, siblings, name, dimension, winner.params[name])
        ):
            line = json.dumps(wider).replace('"', "")
            lines.append(
                f"{name}={value_text(winner.params[name])} is at the edge of its range, and scores improve towards "
                f"it. With {name}: {line} under search, more trials would look further: sweeper resume {extended} "
                f"--set {shlex.quote(f'search.{place}={line}')}"
            )
    return lines


def _place_in_search(spec: Spec, variant: Variant, name: str) -> str:
    """Returns the dotted name under `search` at which that variant's range or choices are written."""
    for group, searched in spec.search.items():
        if isinstance(searched, OneOf) and name in searched.one_of[variant.values[group]]:
            return f"{group}.one_of.{variant.values[group]}.{name}"
    return name


def _about_its_curve(study: StudyRecord, argument: str, winner: TrialRecord) -> list[str]:
    spec, points = study.spec, curve(study.spec, winner)
    metric, objective = spec.sweep.metric, spec.objective
    if len(points) < 2:
        return []
    (end, last), (at, best) = points[-1], min(points, key=lambda point: point[1])
    if last - best > NOTICEABLE * abs(best):
        then, later = (score_text(objective.score(cost)) for cost in (best, last))
        return [f"The winner overfitted: {metric} was {then} at {at:.0%} and {later} later."]
    untuned = (study.variant(winner.variant).baseline or {}).get(metric)
    start = points[0][1] if untuned is None else objective.cost(untuned)
    halfway = next(v for p, v in points if p >= end / 2)
    if halfway - last <= max(MARKED * abs(last), LATE_SHARE * (start - last)):
        return []
    change = " to ".join(score_text(objective.score(cost)) for cost in (halfway, last))
    line = f"The winner was still improving at its end ({change})."
    if not spec.kind.knows_training or {"epochs", "max_steps"} & {*spec.space} or spec.train.max_steps:
        return [line]
    name, epochs = shlex.quote(f"study={study.name[:70]}-longer"), value_text(2 * spec.train.epochs)
    return [
        f"{line} For a new study that trains longer: sweeper resume {argument} --set {name} --set train.epochs={epochs}"
    ]


def _widened(dimension: Dimension, value: Any) -> Any:
    """The dimension as it should be written, if `value` is at an end that can move."""
    if not isinstance(dimension, Range):
        if len(dimension) < 3 or not is_ordered(dimension):  # of two choices, either is an edge
            return None
        choices = sorted(dimension)
        if value == choices[-1] and value > 0:
            return None if isinstance(value, float) and value <= 1 < value * 2 else [*choices, value * 2]
        lower = choices[0] // 2 if isinstance(choices[0], int) else choices[0] / 2
        return [lower, *choices] if value == choices[0] and lower > 0 else None
    low, high = dimension.low, dimension.high
    if dimension.size() < 3 or not low <= value <= high:
        return None
    place = math.log(value / low) / math.log(high / low) if dimension.log else (value - low) / (high - low)
    if place >= 1 - EDGE:
        high = high * 4 if dimension.log else 2 * high - low
    elif place <= EDGE and low > 0 and dimension.step is None and not (dimension.integer and low == 1):
        low = max(1, low // 4) if dimension.integer else low / 4
    else:
        return None
    if dimension.high <= 1 < high:  # it may be a share or a decay
        return None
    kind = int if dimension.integer else lambda number: float(f"{number:.12g}")
    return {"low": kind(low), "high": kind(high)} | dimension.model_dump(include={"log", "step"}, exclude_defaults=True)


def _is_allowed(spec: Spec, name: str, wider: Any) -> bool:
    values = (wider["low"], wider["high"]) if isinstance(wider, dict) else wider
    try:
        for value in values if spec.kind.knows_training else ():
            Train.model_validate({name: value})
    except ValidationError:
        return False
    return True
