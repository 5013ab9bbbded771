"""Tests whether the trials show that scores are still improving at an end of a searched range."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import scipy  # its parts load on first use

from sweeper.search.trials import curve
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, point_id
from sweeper.store.records import TrialRecord

BY_CHANCE = 0.025  # for each of a range's two ends
SHUFFLES = 2000
FEWEST_TRIALS = 5  # four come in the right order by chance once in 24 times


def improves_towards(spec: Spec, trials: Sequence[TrialRecord], name: str, dimension: Dimension, end: float) -> bool:
    """Tests the rank correlation, one-sided and by permutation, in the half of the range that holds the value `end`.

    The other half is left out, since scores improve there too when the optimum lies well inside.
    """
    middle = _middle(dimension)
    outwards = math.copysign(1, end - middle)
    near = [trial for trial in _independent(spec, trials, name) if outwards * (trial.params[name] - middle) >= 0]
    if len(near) < FEWEST_TRIALS:
        return False
    places = scipy.stats.rankdata([outwards * trial.params[name] for trial in near])
    merits = scipy.stats.rankdata(_net_wins(spec, near))
    test = scipy.stats.permutation_test(
        (places,),
        lambda shuffled, axis: (shuffled * merits).sum(axis),
        permutation_type="pairings",
        vectorized=True,
        n_resamples=SHUFFLES,
        alternative="greater",
        random_state=0,
    )
    return bool(test.pvalue <= BY_CHANCE)


def _middle(dimension: Dimension) -> float:
    if not isinstance(dimension, Range):
        return float(statistics.median(dimension))
    if dimension.log:
        return math.sqrt(dimension.low * dimension.high)
    return (dimension.low + dimension.high) / 2


def _independent(spec: Spec, trials: Sequence[TrialRecord], name: str) -> list[TrialRecord]:
    """Returns the furthest run of each point. All trials share a seed, so a repeated point is no new evidence."""
    by_point = {}
    for trial in sorted(trials, key=lambda trial: trial.progress):
        has_result = trial.state == "diverged" or curve(spec, trial)
        if has_result and type(trial.params.get(name)) in (int, float):
            by_point[point_id(trial.params)] = trial
    return list(by_point.values())


def _net_wins(spec: Spec, trials: Sequence[TrialRecord]) -> list[float]:
    """Counts each trial's wins less its defeats. Two trials meet at the last evaluation that both reached."""
    outcomes = np.zeros((len(trials), len(trials)))
    for fraction in spec.sweep.evaluate_at:
        costs = np.array([_cost_at(spec, trial, fraction) for trial in trials])
        reached = ~np.isnan(costs)
        wins = costs[:, None] < costs
        outcomes = np.where(reached[:, None] & reached, wins.astype(int) - wins.T, outcomes)
    return list(outcomes.sum(1))


def _cost_at(spec: Spec, trial: TrialRecord, fraction: float) -> float:
    """Returns the trial's cost at that progress. It is NaN if the trial was ended before, unless it diverged."""
    later = [cost for progress, cost in curve(spec, trial) if progress >= fraction - 1e-9]
    if trial.state == "complete" and trial.value is not None and (fraction == 1 or not later):
        return spec.objective.cost(trial.value)
    if later:
        return later[0]
    if trial.state == "diverged":
        return math.inf
    return math.nan
