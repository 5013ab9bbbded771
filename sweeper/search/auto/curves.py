"""The trials' learning curves, lined up on a few rungs."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.trials import DEAD_STATES, Past, curve
from sweeper.spec.settings import Spec

MOST_RUNGS = 6
MOST_SCORES = 160  # a long study is modelled by its open, its best and its latest trials, so a decision's cost is flat
BEST_MODELLED = 12

Observation = tuple[Params, int, float]  # a point, a rung, and its cost there: infinite where the trial died


def rungs_of(spec: Spec) -> list[float]:
    """Of many evaluations, those nearest to each halving."""
    fractions = spec.sweep.evaluate_at
    if len(fractions) <= MOST_RUNGS:
        return fractions
    return sorted({min(fractions, key=lambda at: abs(math.log2(at) + halvings)) for halvings in range(MOST_RUNGS - 1)})


def rungs_passed(rungs: Sequence[float], progress: float) -> int:
    return bisect.bisect(rungs, progress + 1e-9)


@dataclass(frozen=True)
class Curve:
    trial: Past
    scores: dict[int, float]  # by rung: under `select: best`, the best since the rung before

    @property
    def best(self) -> float:
        return min(self.scores.values(), default=math.inf)


def curve_of(spec: Spec, rungs: Sequence[float], trial: Past) -> Curve:
    scores, passed, best = {}, 0, math.inf
    for progress, value in curve(spec, trial):
        best = min(best, value) if spec.sweep.select == "best" else value
        if (reached := rungs_passed(rungs, progress)) > passed:
            scores[reached - 1], passed, best = best, reached, math.inf
    if trial.state == "complete" and best < math.inf and passed < len(rungs):  # a script may never report 1
        scores[passed] = best
    return Curve(trial, scores)


def observations(curves: Sequence[Curve], rungs: int) -> list[Observation]:
    """A trial that died is shown as the worst, at both ends, or its place would stay attractively unknown."""
    best = sorted(curves, key=lambda each: each.best)[:BEST_MODELLED]
    order = [*best, *(each for each in curves[::-1] if each.trial.state in OPEN_STATES), *curves[::-1]]
    found: dict[int, list[Observation]] = {}
    count = 0
    for each in order:
        if id(each) not in found and count < MOST_SCORES:
            died = dict.fromkeys((0, rungs - 1), math.inf) if each.trial.state in DEAD_STATES else None
            found[id(each)] = [(each.trial.params, rung, score) for rung, score in (died or each.scores).items()]
            count += len(found[id(each)])
    return [seen for each in curves for seen in found.get(id(each), ())]
