"""A metric that is still flat, as exact match is at first, says nothing. There the search goes by the loss."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sweeper.search.ranking.ranked_trial import RankedPoint, RankedTrial
from sweeper.spec.metrics import LOSS_METRICS
from sweeper.spec.settings import Spec

LUCK = 0.02  # a share this far above zero is still flat, while most trials are at zero there


def rank_flat_points_by_loss(spec: Spec, trials: list[RankedTrial]) -> list[RankedTrial]:
    """Returns the trials, with each flat point ranked behind all others, and among the flat ones by its loss."""
    if spec.sweep.metric in LOSS_METRICS or spec.train.task.learns_from_rewards:
        return trials
    scored = [point for trial in trials for point in trial.curve]
    points = [point for point in scored if point.reported.scores.get("eval_loss") is not None]
    flat = _flat_points(points)
    if not flat:
        return trials
    reranked = dict(zip(map(id, flat), _ranked_by_loss(flat, points), strict=True))
    return [trial.with_points([reranked.get(id(point), point) for point in trial.points]) for trial in trials]


def _ranked_by_loss(flat: Sequence[RankedPoint], points: Sequence[RankedPoint]) -> list[RankedPoint]:
    """Returns the flat points with costs that follow their losses, from the worst cost of all `points` upwards."""
    worst_cost = max(point.cost for point in points)
    cost_spread = worst_cost - min(point.cost for point in points)
    losses = [point.reported.scores["eval_loss"] for point in flat]
    lowest_loss = min(losses)
    loss_spread = statistics.median(losses) - lowest_loss
    scale = (cost_spread or 1) / (loss_spread or 1) / 2
    costs = [worst_cost + scale * (loss - lowest_loss) for loss in losses]
    return [replace(point, cost=cost, is_flat=True) for point, cost in zip(flat, costs, strict=True)]


def _flat_points(points: Sequence[RankedPoint]) -> list[RankedPoint]:
    """Returns the points at the worst score so far, if that is zero or has come up twice."""
    worst_cost = max((point.cost for point in points), default=None)
    at_worst = [point for point in points if point.cost == worst_cost]
    if worst_cost == 0:
        return _at_or_near_zero(points, at_worst)
    if len(at_worst) > 1:
        return at_worst
    return []


def _at_or_near_zero(points: Sequence[RankedPoint], at_zero: Sequence[RankedPoint]) -> list[RankedPoint]:
    """Returns the points at zero, and those within `LUCK` of it in an eighth of training where most are at zero."""
    zeros = Counter(map(_eighth, at_zero))
    totals = Counter(map(_eighth, points))
    flat = []
    for point in points:
        is_early = 2 * zeros[_eighth(point)] > totals[_eighth(point)]
        if point.cost == 0 or (is_early and abs(point.cost) <= LUCK):
            flat.append(point)
    return flat


def _eighth(point: RankedPoint) -> int:
    return round(point.progress * 8)
