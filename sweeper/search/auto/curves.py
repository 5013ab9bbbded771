"""The trials' learning curves, lined up on the rungs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.protocol.messages import Params
from sweeper.search.ranking import RankedTrial
from sweeper.search.rungs import rungs_passed
from sweeper.spec.settings import Spec

MOST_SCORES = 160  # a long study is modelled by its open, its best and its latest trials, so a decision's cost is flat
BEST_MODELLED = 12

Observation = tuple[Params, int, float]  # a point, a rung, and its cost there: infinite where the trial died


@dataclass(frozen=True, eq=False)
class Curve:
    trial: RankedTrial
    costs: dict[int, float]  # by rung: under `select: best`, the best since the rung before

    @property
    def best(self) -> float:
        return min(self.costs.values(), default=math.inf)


def curve_of(spec: Spec, rungs: Sequence[float], trial: RankedTrial) -> Curve:
    costs = {}
    passed = 0
    cost = math.inf
    for point in trial.curve:
        if spec.sweep.select == "best":
            cost = min(cost, point.cost)
        else:
            cost = point.cost
        reached = rungs_passed(rungs, point.progress)
        if reached > passed:
            costs[reached - 1] = cost
            passed = reached
            cost = math.inf
    if trial.state == "complete" and cost < math.inf and passed < len(rungs):  # a script may never report 1
        costs[passed] = cost
    return Curve(trial, costs)


def observations(curves: Sequence[Curve], rungs: Sequence[float]) -> list[Observation]:
    """Returns what the Gaussian process is fitted to, in the order of the trials."""
    best = sorted(curves, key=lambda curve: curve.best)[:BEST_MODELLED]
    latest_first = curves[::-1]
    still_open = [curve for curve in latest_first if curve.trial.is_open]
    modelled: dict[Curve, list[Observation]] = {}
    count = 0
    for curve in [*best, *still_open, *latest_first]:
        if curve not in modelled and count < MOST_SCORES:
            modelled[curve] = _observations_of(curve, last_rung=len(rungs) - 1)
            count += len(modelled[curve])
    return [observation for curve in curves for observation in modelled.get(curve, ())]


def _observations_of(curve: Curve, last_rung: int) -> list[Observation]:
    costs = curve.costs
    if curve.trial.has_died:  # it is shown as the worst, at both ends, or its place would stay attractively unknown
        costs = {0: math.inf, last_rung: math.inf}
    return [(curve.trial.params, rung, cost) for rung, cost in costs.items()]
