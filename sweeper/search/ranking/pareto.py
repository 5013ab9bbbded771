"""What further objectives mean for a search that goes by the first."""

import math
from collections.abc import Sequence

from sweeper.search.ranking.ranked_trial import RankedTrial
from sweeper.spec.metrics import Objective, dominates
from sweeper.spec.settings import Spec


def is_on_front(spec: Spec, trial: RankedTrial, others: Sequence[RankedTrial], at: float) -> bool:
    """Tells whether the trial is behind on the first objective, but no peer beats it on all of them."""
    if not spec.sweep.other_metrics:
        return False
    costs = _costs_at(spec, trial, at)
    if costs is None:
        return False
    peers = list(filter(None, (_costs_at(spec, other, at) for other in others)))
    is_behind = any(peer[0] < costs[0] for peer in peers)
    return is_behind and not any(dominates(peer, costs) for peer in peers)


def other_costs(objective: Objective, trials: Sequence[RankedTrial]) -> list[float]:
    """Returns each trial's cost by a further objective. A trial without such a score has the worst."""
    costs = []
    for trial in trials:
        point = trial.selected()
        if point is None:
            costs.append(math.inf)
        else:
            costs.append(objective.rank(trial.counted_scores(point))[0])
    worst = max(filter(math.isfinite, costs), default=0.0)
    return [min(cost, worst) for cost in costs]


def _costs_at(spec: Spec, trial: RankedTrial, fraction: float) -> list[float] | None:
    """Returns each objective's cost at the trial's first evaluation at or past `fraction`."""
    point = next((point for point in trial.points if point.progress >= fraction - 1e-9), None)
    if point is None or point.breach or trial.has_died:
        return None
    scores = trial.counted_scores(point)
    return [objective.rank(scores)[0] for objective in spec.objectives]
