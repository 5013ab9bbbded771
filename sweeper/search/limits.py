"""What limits and further objectives mean for a search that goes by one score."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.protocol.history import HistoryPoint
from sweeper.search.trials import (
    DEAD_STATES,
    EXCESS,
    PAST,
    UNMET,
    Context,
    Past,
    curve,
    held_cost,
    scored_points,
    selected,
)
from sweeper.spec.limits import Untuned, breach, excesses, measurable
from sweeper.spec.metrics import dominates
from sweeper.spec.settings import Spec

CLOSER = 0.9  # an excess that has fallen to this share is on its way to the limit

Courses = Mapping[str, Sequence[float]]  # by metric, one trial's excesses over time, from the untuned model's on


def within_limits(spec: Spec, trials: Sequence[Past], context: Context) -> list[Past]:
    """Copies of the trials, in which each evaluation that cannot win is marked.

    Unless more training may yet bring it within the limits, it also becomes worse than any other: the more so the
    further past them it is, which shows the search the way back.
    """
    costs = [cost for trial in trials for _, cost in curve(spec, trial)] if spec.sweep.limits else []
    if not costs:
        return list(trials)
    marker = _Marker(spec, trials, context, costs)
    return [marker.marked(trial) for trial in trials]


def is_barred(spec: Spec, trial: Past) -> bool:
    """Whether a marked trial has no score to win with, and is not on its way to one."""
    scored = scored_points(spec, trial)
    return bool(scored) and PAST in scored[-1].scores and held_cost(spec, trial) is None


class _Marker:
    def __init__(self, spec: Spec, trials: Sequence[Past], context: Context, costs: Sequence[float]) -> None:
        self.spec = spec
        self.context = context
        self.worst = max(costs)
        self.spread = (max(costs) - min(costs)) or 1.0
        self.courses = {id(trial): _courses(spec, trial, context.untuned.get(trial.variant)) for trial in trials}
        self.largest: dict[str, float] = {}
        self.reachable: set[str] = set()  # the limits that training is not known to leave out of reach
        for name in spec.sweep.limits:
            courses = [by_name[name] for by_name in self.courses.values()]
            self.largest[name] = max((excess for course in courses for excess in course), default=0.0)
            is_too_early = all(len(course) < 2 for course in courses) or _is_flat(name, trials, context)
            if is_too_early or any(map(_came_closer, courses)):
                self.reachable.add(name)

    def marked(self, trial: Past) -> Past:
        untuned = self.context.untuned.get(trial.variant)
        if trial.state == "complete":
            final = self.final_evaluation(trial, untuned)
            if final and breach(measurable(self.spec.sweep.limits, untuned), final.scores, untuned):
                return _with_history(trial, [self.rewritten(point, final, untuned) for point in trial.history])
        return _with_history(trial, [self.marked_point(trial, point, untuned) for point in trial.history])

    def final_evaluation(self, trial: Past, untuned: Untuned) -> HistoryPoint | None:
        """A complete trial keeps the evaluation that its weights had, whatever the limits have since become."""
        chosen = selected(self.spec, trial, untuned)
        if chosen and chosen.progress == trial.selected_at:
            return chosen
        return next((point for point in trial.history if point.progress == trial.selected_at), chosen)

    def marked_point(self, trial: Past, point: HistoryPoint, untuned: Untuned) -> HistoryPoint:
        limits = measurable(self.spec.sweep.limits, untuned)
        if not breach(limits, point.scores, untuned):
            return point
        exceeded = [name for name, excess in excesses(limits, point.scores, untuned).items() if (excess or 0) > 0]
        if all(self.may_reach(name, self.courses[id(trial)][name]) for name in exceeded):
            return point.with_scores({UNMET: True})
        return self.rewritten(point, point, untuned)

    def may_reach(self, name: str, course: Sequence[float]) -> bool:
        """A score that training improves may yet reach its limit. One that it worsens seldom comes back."""
        return _came_closer(course) or (name in self.reachable and course[-1] <= course[0])

    def rewritten(self, point: HistoryPoint, judged_by: HistoryPoint, untuned: Untuned) -> HistoryPoint:
        metric = self.spec.sweep.metric
        if point.scores.get(metric) is None:
            return point
        limits = measurable(self.spec.sweep.limits, untuned)
        shares = []
        for name, excess in excesses(limits, judged_by.scores, untuned).items():
            if excess is None:
                shares.append(1.0)
            elif excess > 0:
                shares.append(excess / self.largest[name])
        excess = sum(shares) / len(limits)
        score = self.spec.objective.score(self.worst + self.spread * (0.5 + excess))
        reason = breach(limits, judged_by.scores, untuned)
        return point.with_scores({metric: score, PAST: reason, EXCESS: excess, UNMET: True})


def _with_history(trial: Past, history: list[HistoryPoint]) -> Past:
    changed = copy.copy(trial)
    changed.history = history
    return changed


def _courses(spec: Spec, trial: Past, untuned: Untuned) -> Courses:
    over_time = [untuned or {}, *(point.scores for point in trial.history)]
    rows = [excesses(spec.sweep.limits, scores, untuned) for scores in over_time]
    return {name: [excess for row in rows if (excess := row[name]) is not None] for name in spec.sweep.limits}


def _is_flat(name: str, trials: Sequence[Past], context: Context) -> bool:
    """Whether a metric has shown nothing yet, as an accuracy that is 0, or the same for every model so far."""
    histories: list[list[Mapping[str, Any]]] = [[point.scores for point in trial.history] for trial in trials]
    histories += [[scores] for scores in context.untuned.values() if scores]
    by_model = [{scores[name] for scores in history if scores.get(name) is not None} for history in histories]
    by_model = [scores for scores in by_model if scores]
    seen = set().union(*by_model)
    return seen == {0} or (len(seen) == 1 and len(by_model) > 1)


def _came_closer(course: Sequence[float]) -> bool:
    first_past = next((excess for excess in course if excess > 0), None)
    return first_past is not None and course[-1] <= CLOSER * first_past


def costs_at(spec: Spec, trial: Past, fraction: float) -> list[float] | None:
    """Each objective's, at the trial's first evaluation at or past `fraction`."""
    point = next((point for point in trial.history if point.progress >= fraction - 1e-9), None)
    if point is None or PAST in point.scores or trial.state in DEAD_STATES:
        return None
    return [each.rank(point.scores)[0] for each in spec.objectives]


def is_on_front(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> bool:
    """Whether it is behind on the first objective, but no peer beats it on all of them."""
    if not spec.sweep.other_metrics or (own := costs_at(spec, trial, at)) is None:
        return False
    peers = [found for other in others if (found := costs_at(spec, other, at))]
    return any(peer[0] < own[0] for peer in peers) and not any(dominates(peer, own) for peer in peers)
