"""What limits and further objectives mean for a search that goes by one score."""

import copy
from collections.abc import Sequence
from typing import Any

from sweeper.search.trials import DEAD_STATES, PAST, Context, Past, curve, selected
from sweeper.spec.limits import Limit, breach
from sweeper.spec.metrics import dominates
from sweeper.spec.settings import Spec


def within_limits(spec: Spec, trials: Sequence[Past], context: Context) -> list[Past]:
    """The trials, with copies of those that could not win as they stand. These become worse than any other."""
    limits, metric = spec.sweep.limits, spec.sweep.metric
    costs = [cost for trial in trials for _, cost in curve(spec, trial)] if limits else []
    if not costs:
        return list(trials)
    worst = spec.objective.score(max(costs) + (max(costs) - min(costs) or 1) / 2)

    def judged(trial: Any) -> Any:
        untuned, point = context.untuned.get(trial.variant), selected(spec, trial)
        due = {name: limit for name, limit in limits.items() if untuned or not limit.is_relative}
        due = {
            name: limit
            for name, limit in due.items()
            if trial.state == "complete" or _moves_away(name, limit, trial, untuned)
        }
        if point and (why := breach(due, point, untuned)):
            trial = copy.copy(trial)
            trial.history = [each | {metric: worst, PAST: why} for each in trial.history]
        return trial

    return list(map(judged, trials))


def _moves_away(name: str, limit: Limit, trial: Past, untuned: Any) -> bool:
    """A score that training improves may yet reach its limit. One that it worsens seldom comes back."""
    values = [each[name] for each in (untuned or {}, *trial.history) if each.get(name) is not None]
    return len(values) > 1 and (values[-1] > values[0] if limit.max is not None else values[-1] < values[0])


def costs_at(spec: Spec, trial: Past, fraction: float) -> list[float] | None:
    """Each objective's, at the trial's first evaluation at or past `fraction`."""
    point = next((point for point in trial.history if point["progress"] >= fraction - 1e-9), None)
    if point is None or PAST in point or trial.state in DEAD_STATES:
        return None
    return [each.rank(point)[0] for each in spec.objectives]


def is_on_front(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> bool:
    """Whether it is behind on the first objective, but no peer beats it on all of them."""
    if not spec.sweep.other_metrics or (own := costs_at(spec, trial, at)) is None:
        return False
    peers = [found for other in others if (found := costs_at(spec, other, at))]
    return any(peer[0] < own[0] for peer in peers) and not any(dominates(peer, own) for peer in peers)
