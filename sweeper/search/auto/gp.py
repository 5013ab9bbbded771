"""Forecasts learning curves from the evaluations so far, with a Gaussian process over point and progress.

A score is the sum of four parts. One is a single curve that all trials follow, each at a speed set by its
hyperparameters: that is why a fast trial's early scores foretell a slow trial's late ones. One is whatever else the
hyperparameters and progress explain, one is the trial's own, and one is linear: trends, and the priors. The speeds
and each part's variance are fitted anew for every decision, so early ranks count only as far as they have held so far.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its parts load on first use

from sweeper.protocol.messages import Params
from sweeper.search.auto import coordinates
from sweeper.search.auto.curves import Observation
from sweeper.spec.space import Space

# Before any evidence, speed goes with these powers of the hyperparameters: more steps or larger ones.
POWERS = {"learning_rate": 0.7, "lr": 0.7, "epochs": 1.0, "batch_size": -0.9}
VARIANCES = (0.6, 0.4, 0.012, 0.004)  # of the shared curve, the hyperparameters' part, a trial's own, and noise
CURVE_LENGTH = 2.0  # the length scale along the shared curve,
PROGRESS_LENGTH = 1.5  # along progress,
RANGE_LENGTH = 0.8  # and across each name's range
TREND = 0.1  # the variance of each slope across the space,
TWIST = 0.05  # and of how it changes with progress
DESCENT = 1.5  # what a score is expected to gain from an eighth to the end
BELOW = 0.2  # the log scale's zero lies below the best score, by this share of the gap from the best to the median


@dataclass(frozen=True)
class Prior:
    """Something that is known beforehand about the scores, and how far it is trusted before any evidence."""

    scores: Callable[[Sequence[Params]], np.ndarray]  # for each point and rung
    weight: float
    deviation: float  # of that weight


@dataclass(frozen=True)
class _Features:
    """What the kernel knows of some points. It is indexed by point and rung, or by observation."""

    places: list[np.ndarray]  # each name's coordinates in the unit hypercube
    logs: np.ndarray  # what each name's power multiplies
    linear: np.ndarray  # the linear part's terms, each scaled by its weight's deviation
    expected: np.ndarray


class _Kernel:
    """The kernel's parameters, from the vector that is fitted: the logs of the variances and lengths, then powers."""

    def __init__(self, theta: np.ndarray, names: int) -> None:
        variances = np.exp(theta[:4])
        lengths = np.exp(theta[4:-names])
        self.variances = variances[:3]
        self.noise = variances[3]
        self.curve_length = lengths[0]
        self.progress_length = lengths[1]
        self.range_lengths = lengths[2:]
        self.powers = theta[-names:]

    def across(self, gaps: np.ndarray) -> np.ndarray:
        """Returns the scaled squared distances across the space, from the squared gaps along each name."""
        return np.tensordot(self.range_lengths**-2, gaps, 1)

    def parts(
        self, *, ahead: np.ndarray, apart: np.ndarray, across: np.ndarray, same: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns three parts' covariances and slopes, from the gaps on the shared curve, in progress and in space."""
        along = apart / self.progress_length**2 / math.log(8) ** 2
        squared = np.broadcast_arrays((ahead / self.curve_length) ** 2, along + across, along)
        parts, slopes = _matern(np.stack(squared))
        parts[2] *= same
        slopes[2] *= same
        scale = self.variances.reshape(3, *[1] * (parts.ndim - 1))
        return scale * parts, scale * slopes


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the correlation at a squared distance, and the slope that its derivatives are made of."""
    distance = np.sqrt(5 * squared)
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay


@dataclass(frozen=True)
class _Covariance:
    """The covariance of the known scores, with what its derivatives are made of."""

    matrix: np.ndarray
    parts: np.ndarray
    slopes: np.ndarray
    ahead: np.ndarray  # how far each observation is ahead of each other on the shared curve


class Warp:
    """Puts scores on a log scale above the best, so that the last percent counts as much as the first fifty."""

    def __init__(self, scores: np.ndarray) -> None:
        finite = scores[np.isfinite(scores)] / 4  # so that no difference overflows
        if not len(finite):
            finite = np.zeros(1)
        self.best = finite.min()
        spread = (np.median(finite) - self.best) or (finite.max() - self.best) or 1.0
        self.below = max(BELOW * spread, 1e-12 * abs(self.best))
        worst = finite.max() - self.best
        if len(finite) < len(scores):  # the trials that died lie beyond it
            worst += spread
        self.cap = min(worst, 10 * spread)
        self.centre = 0.0
        self.scale = 1.0
        warped = self(scores if len(scores) else finite)
        self.centre = warped.mean()
        self.scale = max(warped.std(), 0.5)

    def __call__(self, scores: np.ndarray | float) -> np.ndarray:
        above = np.clip(np.asarray(scores) / 4 - self.best, 0, self.cap)
        return (np.log1p(above / self.below) - self.centre) / self.scale


class Forecast:
    """The fitted Gaussian process. Lower scores are better, and all that it returns is on the scale of `warp`."""

    def __init__(
        self, space: Space, rungs: Sequence[float], seen: Sequence[Observation], priors: Sequence[Prior]
    ) -> None:
        self.space = space
        self.priors = priors
        self.times = np.log(rungs)
        scores = np.array([score for _, _, score in seen])
        self.warp = Warp(scores)
        self._observe([(point, rung) for point, rung, _ in seen])
        self.residuals = self.warp(scores) - self.known.expected

        # The normal prior of the kernel's parameters.
        lengths = [CURVE_LENGTH, PROGRESS_LENGTH, *[RANGE_LENGTH] * len(space)]
        self.theta_mean = np.append(np.log([*VARIANCES, *lengths]), [POWERS.get(name, 0) for name in space])
        power_deviations = [0.3 if name in POWERS else 1.0 for name in space]
        self.theta_deviation = np.array([1.0] * (len(VARIANCES) + len(lengths)) + power_deviations)

        self.kernel = _Kernel(self._fit(), len(space))
        self.inverse = np.linalg.inv(self._covariance(self.kernel).matrix)
        self.weights = self.inverse @ self.residuals

    def predict(self, points: Sequence[Params]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each point's expected score at each rung, and the covariances between its rungs."""
        kernel = self.kernel
        features = self._features(points)
        gaps = coordinates.squared_gaps(features.places, self.known.places)
        reach = self.times + (kernel.powers @ features.logs)[:, None]
        parts, _ = kernel.parts(
            ahead=reach[..., None] - self._known_reach(kernel),
            apart=(self.times[:, None] - self.at) ** 2,
            across=kernel.across(gaps)[:, None],
            same=(gaps.sum(0) == 0)[:, None],
        )
        with_known = parts.sum(0)
        with_known += features.linear @ self.known.linear.T

        between = self.times[:, None] - self.times
        parts, _ = kernel.parts(ahead=between, apart=between**2, across=np.zeros(1), same=np.ones(1))
        linear = features.linear @ features.linear.transpose(0, 2, 1)
        with_itself = parts.sum(0) + kernel.noise * np.eye(len(self.times)) + linear

        means = features.expected + with_known @ self.weights
        return means, with_itself - with_known @ self.inverse @ with_known.transpose(0, 2, 1)

    def awaiting(self, pending: Sequence[tuple[Params, int]]) -> "Forecast":
        """Returns the forecast as it will be if the `pending` evaluations come out as expected."""
        if not pending:
            return self
        later = copy.copy(self)
        later._observe([*self.seen, *pending])
        later.inverse = np.linalg.inv(later._covariance(self.kernel).matrix)
        later.weights = np.append(self.weights, np.zeros(len(pending)))
        return later

    def relevance(self) -> np.ndarray:
        """Returns how fast the scores change along each name, as a share of the fastest."""
        lengths = self.kernel.range_lengths
        return (lengths.min() / lengths) ** 2

    def negative_log_posterior(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns its value for these parameters of the kernel, and its gradient."""
        kernel = _Kernel(theta, len(self.space))
        covariance = self._covariance(kernel)
        inverse = np.linalg.inv(covariance.matrix)
        weights = inverse @ self.residuals
        shift = (theta - self.theta_mean) / self.theta_deviation
        value = (self.residuals @ weights + np.linalg.slogdet(covariance.matrix)[1] + shift @ shift) / 2

        pull = (inverse - np.outer(weights, weights)) / 2  # the derivative by each covariance
        slopes = covariance.slopes
        on_curve = pull * slopes[0] * covariance.ahead / kernel.curve_length**2
        by_progress = (pull * (slopes[1] + slopes[2]) * self.apart).sum() / (kernel.progress_length * math.log(8)) ** 2
        gradient: list[Any] = [
            np.tensordot(covariance.parts, pull, 2),
            [kernel.noise * np.trace(pull), (on_curve * covariance.ahead).sum(), by_progress],
            np.tensordot(self.gaps, pull * slopes[1], 2) / kernel.range_lengths**2,
            -2 * self.known.logs @ on_curve.sum(1),
        ]
        return value, np.concatenate(gradient) + shift / self.theta_deviation

    def _fit(self) -> np.ndarray:
        """Returns the kernel's likeliest parameters."""
        if len(self.seen) <= 2:
            return self.theta_mean
        leeway = 3 * self.theta_deviation
        bounds = scipy.optimize.Bounds(self.theta_mean - leeway, self.theta_mean + leeway)
        result = scipy.optimize.minimize(
            self.negative_log_posterior, self.theta_mean, jac=True, bounds=bounds, options={"maxiter": 8}
        )
        return result.x

    def _observe(self, seen: list[tuple[Params, int]]) -> None:
        """Computes all that the kernel needs of the known points and rungs, whatever its parameters are."""
        self.seen = seen
        rungs = np.array([rung for _, rung in seen], dtype=int)
        features = self._features([point for point, _ in seen])
        observed = (np.arange(len(seen)), rungs)
        self.known = _Features(features.places, features.logs, features.linear[observed], features.expected[observed])
        self.at = self.times[rungs]
        self.apart = (self.at[:, None] - self.at) ** 2
        self.gaps = coordinates.squared_gaps(features.places, features.places)
        self.same = self.gaps.sum(0) == 0
        self.linear = self.known.linear @ self.known.linear.T

    def _features(self, points: Sequence[Params]) -> _Features:
        places = coordinates.positions(self.space, points)
        logs = [_speed_term(name, place, points) for name, place in zip(self.space, places, strict=True)]
        shape = (len(points), len(self.times))
        early = np.broadcast_to(-self.times / math.log(8), shape)[..., None]  # 1 at an eighth, and 0 at the end
        offsets = np.hstack(places)[:, None] - 0.5 + np.zeros(early.shape)
        terms = [np.ones(early.shape), early, math.sqrt(TREND) * offsets, math.sqrt(TWIST) * offsets * early]
        expected = np.zeros(shape)
        for prior in self.priors:
            scores = prior.scores(points) + np.zeros(shape)
            terms.append(prior.deviation * scores[..., None])
            expected += prior.weight * scores
        expected += DESCENT * (early[..., 0] - 0.6)
        return _Features(places, np.stack(logs), np.concatenate(terms, -1), expected)

    def _known_reach(self, kernel: _Kernel) -> np.ndarray:
        """Returns how far along the shared curve each observation lies."""
        return self.at + kernel.powers @ self.known.logs

    def _covariance(self, kernel: _Kernel) -> _Covariance:
        reach = self._known_reach(kernel)
        ahead = reach[:, None] - reach
        parts, slopes = kernel.parts(ahead=ahead, apart=self.apart, across=kernel.across(self.gaps), same=self.same)
        matrix = parts.sum(0) + self.linear + kernel.noise * np.eye(len(reach))
        return _Covariance(matrix, parts, slopes, ahead)


def _speed_term(name: str, place: np.ndarray, points: Sequence[Params]) -> np.ndarray:
    """Returns for each point what this name's power multiplies, in the log of a trial's speed."""
    if name in POWERS:
        values = [point.get(name) for point in points]
        return np.log([max(value or 0, 1e-12) if coordinates.is_number(value) else 1.0 for value in values])
    if place.shape[1] == 1:
        return place[:, 0]
    return np.zeros(len(points))  # unordered choices have no direction
