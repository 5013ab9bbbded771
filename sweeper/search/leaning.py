"""A metric that is still flat, as exact match is at first, says nothing. There the search goes by the loss."""

import copy
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sweeper.protocol.history import HistoryPoint
from sweeper.search.trials import FLAT, Past
from sweeper.spec.metrics import LOSS_METRICS
from sweeper.spec.settings import Spec

LUCK = 0.02  # a share this far above zero is still flat, while most trials are at zero there


def leaning_on_loss(spec: Spec, trials: Sequence[Past]) -> list[Past]:
    """The trials, with copies of those that have flat scores. These become worse than any other, by their loss."""
    metric, objective = spec.sweep.metric, spec.objective
    if metric in LOSS_METRICS:
        return list(trials)
    every = (point for trial in trials for point in trial.history)
    points = [point for point in every if None not in (point.scores.get(metric), point.scores.get("eval_loss"))]
    if not (flat := _flat(spec, points)):
        return list(trials)
    costs = [objective.cost(point.scores[metric]) for point in points]
    losses = [point.scores["eval_loss"] for point in flat]
    floor, lowest = max(costs), min(losses)
    scale = (floor - min(costs) or 1) / (statistics.median(losses) - lowest or 1) / 2
    rewritten = {}
    for point in flat:
        score = objective.score(floor + scale * (point.scores["eval_loss"] - lowest))
        rewritten[id(point)] = point.with_scores({metric: score, FLAT: point.scores[metric]})

    def leaned(trial: Any) -> Any:
        if any(id(point) in rewritten for point in trial.history):
            trial = copy.copy(trial)
            trial.history = [rewritten.get(id(point), point) for point in trial.history]
        return trial

    return list(map(leaned, trials))


def _flat(spec: Spec, points: Sequence[HistoryPoint]) -> list[HistoryPoint]:
    """Those at the worst score so far, if that is zero or has come up twice."""
    metric = spec.sweep.metric
    floor = max((point.scores[metric] for point in points), key=spec.objective.cost, default=None)
    at_floor = [point for point in points if point.scores[metric] == floor]
    if floor != 0:
        return at_floor if len(at_floor) > 1 else []
    stuck, count = (Counter(round(point.progress * 8) for point in some) for some in (at_floor, points))
    is_early = {eighth: 2 * stuck[eighth] > count[eighth] for eighth in count}
    return [point for point in points if abs(point.scores[metric]) <= LUCK * is_early[round(point.progress * 8)]]
