"""What more training is worth, for each trial and each new point: the gain to expect for a full trial's cost."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.auto import cube, curves
from sweeper.search.auto.forecast import Forecast
from sweeper.search.auto.guides import guides_for
from sweeper.search.trials import Context, Past, held_cost
from sweeper.search.variants import open_variants
from sweeper.spec.settings import Spec
from sweeper.spec.space import Space, point_id

CANDIDATES = 128
CENTRE = 0.3  # how far the first trial leans to the middle of the space, against the guides
LOADED = 1.25  # how much more a trial is worth if it needs no loading
APART = 0.07  # the squared distance in the unit cube within which a point mostly repeats another
# The chances that part the outcomes of a trial's next evaluation, finest where it does best.
_EDGES = np.array([0, 0.01, 0.03, 0.07, 0.13, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1])


@dataclass(frozen=True)
class Prospect:
    worth: float
    chance: float  # of beating the best score


class Outlook:
    def __init__(self, spec: Spec, trials: Sequence[Past], context: Context, judged: Past | None = None) -> None:
        """The `judged` trial waits at an evaluation. What the other running ones will show is not known yet."""
        self.spec, self.rungs, self.count = spec, curves.rungs_of(spec), len(trials)
        self.space, self.trials = spec.space, trials
        self.holds = {judged.variant} if judged else set(context.holds)
        self.curves = [curves.curve_of(spec, self.rungs, trial) for trial in trials]
        guides = context.remembered("guides", (spec.train, spec.search, self.rungs), lambda: guides_for(spec, context))
        seen = curves.observations(self.curves, len(self.rungs))
        self.fitted = context.remembered(
            "forecast", (spec.search, guides, seen), lambda: Forecast(self.space, self.rungs, seen, guides)
        )
        running = [trial for trial in trials if trial.state == "running" and trial is not judged]
        self.pending = pending = [(trial.params, min(self.passed(trial), len(self.rungs) - 1)) for trial in running]
        self.forecast, self.context = self.fitted.awaiting(pending), context
        self.scoring = np.array([spec.sweep.select == "best" or at == 1 for at in self.rungs])
        self.may_probe = spec.sweep.pruner != "none"
        self.bar = self._bar(pending)

    def passed(self, trial: Past) -> int:
        return curves.rungs_passed(self.rungs, trial.history[-1].progress if trial.history else 0)

    def _bar(self, pending: Sequence[tuple[Params, int]]) -> float:
        """The score to beat: in hand or expected of a running trial, and until there is a winner, of any point."""
        states = ("complete", *OPEN_STATES) if self.spec.sweep.select == "best" else ("complete",)
        costs = [(trial, held_cost(self.spec, trial)) for trial in self.trials if trial.state in states]
        held = [cost for _, cost in costs if cost is not None]
        has_winner = any(trial.state == "complete" and cost is not None for trial, cost in costs)
        found = [float(self.forecast.warp(min(held)))] if held else []
        if pending and (due := [(point, rung) for point, rung in pending if self.scoring[rung]]):
            means = self.forecast.predict([point for point, _ in due])[0]
            found += [means[index, rung] for index, (_, rung) in enumerate(due)]
        if not has_winner and (points := self.candidates({})):
            found.append(self.forecast.predict(points)[0][:, self.scoring].min())
        return min(found, default=0.0)

    def candidates(self, fixed: Params) -> list[Params]:
        """Seeded by the trial's number, so that nothing repeats after a resume."""
        random, spaces = np.random.RandomState([self.spec.seed, self.count]), self._spaces(fixed)
        shapes = ((space, (max(16, CANDIDATES // len(spaces)), len(space))) for space in spaces)
        return [
            point | fixed for space, shape in shapes for point in cube.points_at(space, random.uniform(0, 1, shape))
        ]

    def _spaces(self, fixed: Params) -> list[Space]:
        """Returns those of the variants that a new trial may be of."""
        variants = open_variants(self.spec, self.trials, self.context, fixed, within_budget=not fixed)
        return [variant.space for variant in variants]

    def _for_its_cost(self, points: Sequence[Params]) -> np.ndarray | float:
        """A variant's trials cost what its model does, and less while a worker holds it."""
        if self.spec.is_plain:  # no worker ever loads another model
            return 1.0
        keys = map(self.spec.variant_key, points)
        return np.array([(LOADED if key in self.holds else 1) / self.context.size_of(key).weight for key in keys])

    def new_points(self, fixed: Params) -> list[tuple[Params, float]]:
        """Points that were not tried, with their worth, the best first."""
        inputs = self.fitted, self.pending, self.bar, self.count, fixed, self.holds, self._spaces(fixed)
        return self.context.remembered("new points", inputs, lambda: self._new_points(fixed))

    def _new_points(self, fixed: Params) -> list[tuple[Params, float]]:
        tried = {point_id(each.trial.params) for each in self.curves}
        drawn = {point_id(point): point for point in self.candidates(fixed)}
        points = [point for key, point in drawn.items() if key not in tried]
        keys = {self.spec.variant_key(point) for point in points}
        if len(keys) == 1 and not any(each.trial.variant in keys for each in self.curves):  # the first of its kind
            space = self.spec.variant(keys.pop()).space
            points.insert(0, cube.points_at(space, np.full((1, len(space)), 0.49))[0] | fixed)
            means = self.forecast.predict(points)[0][:, self.scoring].min(1)
            far = sum(((place - 0.5) ** 2).sum(1) for place in cube.positions(space, points))
            worths = -means - CENTRE * far
        else:
            worths = self._worths(points, 0, 0.0)[0] * self._novelty(points) if points else np.zeros(0)
        return [(points[index], worths[index]) for index in np.argsort(-worths, kind="stable")]

    def _novelty(self, points: Sequence[Params], passed: int = -1) -> np.ndarray:
        """All trials share a seed, so a point beside one that got beyond `passed` rungs would only repeat it."""
        further = [each.trial.params for each in self.curves[-200:] if self.passed(each.trial) > passed]
        if not further:
            return np.ones(len(points))
        tried = cube.positions(self.space, further)
        gaps = np.tensordot(self.forecast.relevance(), cube.squared_gaps(cube.positions(self.space, points), tried), 1)
        return 1 - np.exp(-gaps.min(1) / APART)

    def prospects(self, trials: Sequence[Past]) -> list[Prospect]:
        found: dict[int, Prospect] = {}
        for passed in {self.passed(trial) for trial in trials}:
            group, first = [trial for trial in trials if self.passed(trial) == passed], min(passed, len(self.rungs) - 1)
            worths, chances = self._worths([trial.params for trial in group], first, [0, *self.rungs][first])
            worths = worths * self._novelty([trial.params for trial in group], passed)
            found |= {id(trial): Prospect(*both) for trial, *both in zip(group, worths, chances, strict=True)}
        return [found[id(trial)] for trial in trials]

    def _worths(self, points: Sequence[Params], rung: int, done: float) -> tuple[np.ndarray, np.ndarray]:
        """Looks two steps ahead: train to `rung`, and only if that comes out well enough, on to a later one."""
        means, covariances = self.forecast.predict(points)
        means, covariances = means[:, rung:, None], covariances[:, rung:, rung:]
        variances = np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 1e-9)[..., None]
        shifts = covariances[:, 0, :, None] / np.sqrt(variances[:, :1])
        outcomes, spreads = _outcomes()
        deviations = np.sqrt(np.maximum(variances - shifts**2 * (1 - spreads), 1e-9))
        margins = (self.bar - means - shifts * outcomes) / deviations
        chances = scipy.special.ndtr(margins)
        gains = deviations * (margins * chances + np.exp(-(margins**2) / 2) / math.sqrt(2 * math.pi))
        ends = np.array(self.rungs[rung:])[:, None]
        costs = ends[0] - done + _EDGES[1:] * (ends - ends[0])
        worths = (
            ((gains * np.diff(_EDGES)).cumsum(-1) / costs) if self.may_probe else (gains @ np.diff(_EDGES))[..., None]
        )
        scoring = self.scoring[rung:]
        worth = worths[:, scoring].max((1, 2)) * self._for_its_cost(points)
        return worth, (chances @ np.diff(_EDGES))[:, scoring].max(1)


@functools.cache
def _outcomes() -> tuple[np.ndarray, np.ndarray]:
    """A standard normal's mean and variance between each two of `_EDGES`."""
    ends = scipy.special.ndtri(_EDGES).clip(-9, 9)
    density, widths = np.exp(-(ends**2) / 2) / math.sqrt(2 * math.pi), np.diff(_EDGES)
    means = -np.diff(density) / widths
    return means, 1 - np.diff(ends * density) / widths - means**2
