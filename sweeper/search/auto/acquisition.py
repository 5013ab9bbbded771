"""What more training is worth, for each trial and each new point: the gain to expect for a full trial's cost."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from sweeper.protocol.messages import Params
from sweeper.search.auto import coordinates, curves
from sweeper.search.auto.gp import Forecast
from sweeper.search.auto.priors import priors_for
from sweeper.search.ranking import RankedTrial
from sweeper.search.rungs import rungs_evaluated, rungs_of
from sweeper.search.trials import Context
from sweeper.search.variants import open_variants, whose_turn
from sweeper.spec.settings import Spec
from sweeper.spec.space import Space, point_id

CANDIDATES = 128
CENTRE = 0.3  # how strongly the first trial is drawn to the middle of the space, against the priors
LOADED = 1.25  # how much more a trial is worth if it needs no loading
APART = 0.07  # the squared distance in the unit hypercube within which a point mostly repeats another
MOST_NEIGHBOURS = 200  # a point's novelty is measured against so many of the latest trials
# The chances that part the outcomes of a trial's next evaluation, finest where it does best.
_EDGES = np.array([0, 0.01, 0.03, 0.07, 0.13, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1])


@dataclass(frozen=True)
class Prospect:
    """What is to be expected of going on with a trial."""

    worth: float
    chance: float  # of beating the best score


@dataclass(frozen=True)
class Candidate:
    """A point that has not been tried."""

    point: Params
    worth: float


class Acquisition:
    """The acquisition function: the expected improvement for each unit of cost, looking two steps ahead."""

    def __init__(
        self, spec: Spec, trials: Sequence[RankedTrial], context: Context, judged: RankedTrial | None = None
    ) -> None:
        """Fits the forecast. The `judged` trial waits at an evaluation. What other running ones show is yet to come."""
        self.spec = spec
        self.trials = trials
        self.context = context
        self.rungs = rungs_of(spec)
        self.can_win = np.array([spec.sweep.select == "best" or at == 1 for at in self.rungs])  # by rung
        self.loaded = {judged.variant} if judged else set(context.loaded)
        running = [trial for trial in trials if trial.state == "running" and trial is not judged]
        self.pending = [(trial.params, self._next_rung(self._passed(trial))) for trial in running]
        self.fitted = self._fit()
        self.forecast = self.fitted.awaiting(self.pending)
        self.incumbent = self._incumbent()

    def new_points(self, fixed: Params) -> list[Candidate]:
        """Returns points with the `fixed` values that were not tried, the best first."""
        inputs = (self.fitted, self.pending, self.incumbent, len(self.trials), fixed, self.loaded, self._spaces(fixed))
        return self.context.cached("new points", inputs, lambda: self._new_points(fixed))

    def prospects(self, trials: Sequence[RankedTrial]) -> dict[RankedTrial, Prospect]:
        """Returns each trial's prospect, in their order."""
        prospects = {}
        for passed in {self._passed(trial) for trial in trials}:
            group = [trial for trial in trials if self._passed(trial) == passed]
            points = [trial.params for trial in group]
            worths, chances = self._worths(points, self._next_rung(passed))
            further = [trial for trial in self.trials[-MOST_NEIGHBOURS:] if self._passed(trial) > passed]
            worths = worths * self._novelty(points, further)
            for trial, worth, chance in zip(group, worths, chances, strict=True):
                prospects[trial] = Prospect(worth, chance)
        return {trial: prospects[trial] for trial in trials}

    def _passed(self, trial: RankedTrial) -> int:
        return rungs_evaluated(self.rungs, trial.record)

    def _next_rung(self, passed: int) -> int:
        return min(passed, len(self.rungs) - 1)

    def _fit(self) -> Forecast:
        spec = self.spec
        context = self.context
        priors = context.cached("priors", (spec.train, spec.search, self.rungs), lambda: priors_for(spec, context))
        seen = curves.observations([curves.curve_of(spec, self.rungs, trial) for trial in self.trials], self.rungs)
        inputs = (spec.search, priors, seen)
        return context.cached("forecast", inputs, lambda: Forecast(spec.space, self.rungs, seen, priors))

    def _incumbent(self) -> float:
        """Returns the score to beat: in hand or expected of a running trial, and without a winner, of any point."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        scores = []
        held = self._best_held_cost()
        if held is not None:
            scores.append(float(self.forecast.warp(held)))
        due = [(point, rung) for point, rung in self.pending if self.can_win[rung]]
        if due:
            means, _ = self.forecast.predict([point for point, _ in due])
            scores += [means[index, rung] for index, (_, rung) in enumerate(due)]
        if all(trial.held_cost is None for trial in complete):
            points = self._draw({})
            if points:
                scores.append(self._best_expected(points).min())
        return min(scores, default=0.0)

    def _best_held_cost(self) -> float | None:
        """Returns the best cost with which a trial has completed, or could complete now."""
        open_trials_count = self.spec.sweep.select == "best"
        able = [trial for trial in self.trials if trial.state == "complete" or (open_trials_count and trial.is_open)]
        costs = [trial.held_cost for trial in able]
        return min((cost for cost in costs if cost is not None), default=None)

    def _best_expected(self, points: Sequence[Params]) -> np.ndarray:
        """Returns the best score that each point is expected to have at a rung that can win."""
        means, _ = self.forecast.predict(points)
        return means[:, self.can_win].min(1)

    def _spaces(self, fixed: Params) -> list[Space]:
        """Returns the spaces of the variants that a new trial may be of."""
        variants = open_variants(self.spec, self.trials, self.context, fixed, within_budget=not fixed)
        return [variant.space for variant in whose_turn(variants, self.trials)]

    def _draw(self, fixed: Params) -> list[Params]:
        """Returns random points. They are seeded by the trial's number, so that nothing repeats after a resume."""
        random = np.random.RandomState([self.spec.seed, len(self.trials)])
        spaces = self._spaces(fixed)
        points = []
        for space in spaces:
            count = max(16, CANDIDATES // len(spaces))
            places = random.uniform(0, 1, (count, len(space)))
            points += [point | fixed for point in coordinates.points_at(space, places)]
        return points

    def _new_points(self, fixed: Params) -> list[Candidate]:
        points = self._untried(self._draw(fixed))
        if not points:
            return []
        keys = {self.spec.variant_key(point) for point in points}
        if len(keys) == 1 and not any(trial.variant in keys for trial in self.trials):  # the first of its variant
            space = self.spec.variant(keys.pop()).space
            (middle,) = coordinates.points_at(space, np.full((1, len(space)), 0.49))
            points.insert(0, middle | fixed)
            worths = self._worths_as_first(points, space)
        else:
            worths, _ = self._worths(points, rung=0)
            worths = worths * self._novelty(points, self.trials[-MOST_NEIGHBOURS:])
        return [Candidate(points[index], worths[index]) for index in np.argsort(-worths, kind="stable")]

    def _untried(self, points: Sequence[Params]) -> list[Params]:
        """Returns the points that no trial has, each once."""
        tried = {point_id(trial.params) for trial in self.trials}
        distinct = {point_id(point): point for point in points}
        return [point for key, point in distinct.items() if key not in tried]

    def _worths_as_first(self, points: Sequence[Params], space: Space) -> np.ndarray:
        """Returns each point's worth as a variant's first: a good expected score, near the middle of its space."""
        off_centre = sum(((place - 0.5) ** 2).sum(1) for place in coordinates.positions(space, points))
        return -self._best_expected(points) - CENTRE * off_centre

    def _novelty(self, points: Sequence[Params], further: Sequence[RankedTrial]) -> np.ndarray:
        """Returns from 0 to 1 how new each point is. All trials share a seed, so one beside a trial only repeats it."""
        if not further:
            return np.ones(len(points))
        space = self.spec.space
        tried = coordinates.positions(space, [trial.params for trial in further])
        by_name = coordinates.squared_gaps(coordinates.positions(space, points), tried)
        gaps = np.tensordot(self.forecast.relevance(), by_name, 1)
        return 1 - np.exp(-gaps.min(1) / APART)

    def _worths(self, points: Sequence[Params], rung: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each point's worth and its chance of winning, when `rung` is its next.

        It is trained to that rung, and only if that comes out well enough, on to a later one.
        """
        gains, chances = self._improvements(points, rung)
        outcome_chances = np.diff(_EDGES)
        if self.spec.sweep.pruner == "none":
            worths = (gains @ outcome_chances)[..., None]
        else:
            done = [0.0, *self.rungs][rung]
            ends = np.array(self.rungs[rung:])[:, None]
            costs = ends[0] - done + _EDGES[1:] * (ends - ends[0])
            worths = (gains * outcome_chances).cumsum(-1) / costs
        can_win = self.can_win[rung:]
        worth = worths[:, can_win].max((1, 2)) * self._cheapness(points)
        return worth, (chances @ outcome_chances)[:, can_win].max(1)

    def _improvements(self, points: Sequence[Params], rung: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the expected improvement and its chance, by point, by rung from `rung` on, and by outcome there."""
        means, covariances = self.forecast.predict(points)
        means = means[:, rung:, None]
        covariances = covariances[:, rung:, rung:]
        variances = np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 1e-9)[..., None]
        shifts = covariances[:, 0, :, None] / np.sqrt(variances[:, :1])
        outcomes, spreads = _outcomes()
        deviations = np.sqrt(np.maximum(variances - shifts**2 * (1 - spreads), 1e-9))
        margins = (self.incumbent - means - shifts * outcomes) / deviations
        chances = scipy.special.ndtr(margins)
        gains = deviations * (margins * chances + _normal_density(margins))
        return gains, chances

    def _cheapness(self, points: Sequence[Params]) -> np.ndarray:
        """Returns the inverse of each point's cost. That is its variant's, and less while a worker holds that."""
        factors = np.ones(len(points))
        for index, point in enumerate(points):
            if not self.spec.is_plain:  # or no worker ever loads another model
                key = self.spec.variant_key(point)
                bonus = LOADED if key in self.loaded else 1
                factors[index] = bonus / self.context.size_of(key).weight
            if self.spec.train.task.learns_from_rewards and "group_size" in point:
                variant = self.spec.variant(self.spec.variant_key(point))
                factors[index] *= variant.spec.largest_group_size / point["group_size"]
        return factors


def _normal_density(values: np.ndarray) -> np.ndarray:
    return np.exp(-(values**2) / 2) / math.sqrt(2 * math.pi)


@functools.cache
def _outcomes() -> tuple[np.ndarray, np.ndarray]:
    """Returns a standard normal's mean and variance between each two of `_EDGES`."""
    ends = scipy.special.ndtri(_EDGES).clip(-9, 9)
    density = _normal_density(ends)
    widths = np.diff(_EDGES)
    means = -np.diff(density) / widths
    return means, 1 - np.diff(ends * density) / widths - means**2
