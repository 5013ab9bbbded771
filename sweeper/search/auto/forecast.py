"""Forecasts learning curves from the evaluations so far, with a Gaussian process over point and progress.

A score is the sum of four parts. One is a single curve that all trials follow, each at a speed set by its
hyperparameters: that is why a fast trial's early scores foretell a slow trial's late ones. One is whatever else the
hyperparameters and progress explain, one is the trial's own, and one is straight: trends, and the guides. The speeds
and each part's share are fitted anew for every decision, so early ranks count only as far as they have held so far.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its parts load on first use

from sweeper.protocol.messages import Params
from sweeper.search.auto import cube
from sweeper.search.auto.curves import Observation
from sweeper.spec.space import Space

# Before any evidence, speed goes with these powers of the hyperparameters: more steps or larger ones.
POWERS = {"learning_rate": 0.7, "lr": 0.7, "epochs": 1.0, "batch_size": -0.9}
# The variances of the shared curve, the hyperparameters' part, a trial's own, and noise.
SHARES = (0.6, 0.4, 0.012, 0.004)
LENGTHS = (2.0, 1.5, 0.8)  # along the shared curve, along progress, and across each name's range
TREND, TWIST = 0.1, 0.05  # the variances of each slope across the space, and of how it changes with progress
DESCENT = 1.5  # what a score is expected to gain from an eighth to the end
BELOW = 0.2  # the log scale's zero lies below the best score, by this share of the gap from the best to the median


@dataclass(frozen=True)
class Guide:
    """Something that is known beforehand about the scores, and how far it is trusted before any evidence."""

    scores: Callable[[Sequence[Params]], np.ndarray]  # for each point and rung
    weight: float
    doubt: float


@dataclass(frozen=True)
class _Features:
    """Indexed by point and rung, or by observation."""

    places: list[np.ndarray]  # each name's coordinates in the unit cube
    logs: np.ndarray  # what each name's power multiplies
    straight: np.ndarray  # the straight part's terms, each scaled by its weight's deviation
    expected: np.ndarray


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation at a squared distance, and what its derivatives are made of."""
    distance = np.sqrt(5 * squared)
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay


class Warp:
    """On a log scale above the best, so that the last percent counts as much as the first fifty."""

    def __init__(self, scores: np.ndarray) -> None:
        finite = scores[np.isfinite(scores)] / 4  # so that no difference overflows
        finite = finite if len(finite) else np.zeros(1)
        self.best = finite.min()
        spread = (np.median(finite) - self.best) or (finite.max() - self.best) or 1.0
        self.below = max(BELOW * spread, 1e-12 * abs(self.best))
        self.cap = min(finite.max() - self.best + spread * (len(finite) < len(scores)), 10 * spread)
        self.centre, self.scale = 0.0, 1.0
        warped = self(scores if len(scores) else finite)
        self.centre, self.scale = warped.mean(), max(warped.std(), 0.5)

    def __call__(self, scores: np.ndarray | float) -> np.ndarray:
        above = np.clip(np.asarray(scores) / 4 - self.best, 0, self.cap)
        return (np.log1p(above / self.below) - self.centre) / self.scale


class Forecast:
    def __init__(
        self, space: Space, rungs: Sequence[float], seen: Sequence[Observation], guides: Sequence[Guide]
    ) -> None:
        """Lower scores are better. Everything that it returns is on the scale of `warp`."""
        self.space, self.guides, self.times = space, guides, np.log(rungs)
        scores = np.array([score for _, _, score in seen])
        self.warp = Warp(scores)
        self._observe([(point, rung) for point, rung, _ in seen])
        self.residuals = self.warp(scores) - self.known.expected
        # The logs of the four variances and of the length scales; then the powers.
        lengths = [*LENGTHS[:2], *[LENGTHS[2]] * len(space)]
        self.prior = np.append(np.log([*SHARES, *lengths]), [POWERS.get(name, 0) for name in space])
        self.leeway = np.array([1.0] * (6 + len(space)) + [0.3 if name in POWERS else 1.0 for name in space])
        self.fitted = self.prior
        if len(seen) > 2:
            bounds = scipy.optimize.Bounds(self.prior - 3 * self.leeway, self.prior + 3 * self.leeway)
            self.fitted = scipy.optimize.minimize(
                self.misfit, self.prior, jac=True, bounds=bounds, options={"maxiter": 8}
            ).x
        self.inverse = np.linalg.inv(self._covariance(self.fitted)[0])
        self.weights = self.inverse @ self.residuals

    def awaiting(self, pending: Sequence[tuple[Params, int]]) -> "Forecast":
        """As it will be if the `pending` evaluations come out as expected: as sure of them as of the others."""
        if not pending:
            return self
        later = copy.copy(self)
        later._observe([*self.seen, *pending])
        later.inverse = np.linalg.inv(later._covariance(self.fitted)[0])
        later.weights = np.append(self.weights, np.zeros(len(pending)))
        return later

    def _observe(self, seen: list[tuple[Params, int]]) -> None:
        self.seen, rungs = seen, np.array([rung for _, rung in seen], dtype=int)
        found, own = self._features([point for point, _ in seen]), (np.arange(len(seen)), rungs)
        self.known = _Features(found.places, found.logs, found.straight[own], found.expected[own])
        self.at, self.gaps = self.times[rungs], cube.squared_gaps(found.places, found.places)
        self.apart, self.same = (self.at[:, None] - self.at) ** 2, self.gaps.sum(0) == 0
        self.straight = self.known.straight @ self.known.straight.T

    def _features(self, points: Sequence[Params]) -> _Features:
        places, shape = cube.positions(self.space, points), (len(points), len(self.times))
        logs = [
            np.log([max(point[name], 1e-12) if cube.is_number(point.get(name)) else 1.0 for point in points])
            if name in POWERS
            else place[:, 0] * (place.shape[1] == 1)
            for name, place in zip(self.space, places, strict=True)
        ]
        early = np.broadcast_to(-self.times / math.log(8), shape)[..., None]
        offsets = np.hstack(places)[:, None] - 0.5 + 0 * early
        guided = [guide.scores(points) + np.zeros(shape) for guide in self.guides]
        terms = [1 + 0 * early, early, math.sqrt(TREND) * offsets, math.sqrt(TWIST) * offsets * early]
        terms += [guide.doubt * scores[..., None] for guide, scores in zip(self.guides, guided, strict=True)]
        expected = sum(guide.weight * scores for guide, scores in zip(self.guides, guided, strict=True))
        return _Features(places, np.stack(logs), np.concatenate(terms, -1), expected + DESCENT * (early[..., 0] - 0.6))

    def _unpack(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = len(self.space)
        return np.exp(theta[:4]), np.exp(theta[4:-count]), theta[-count:]

    def _parts(
        self, theta: np.ndarray, ahead: np.ndarray, apart: np.ndarray, across: np.ndarray, same: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Three parts' covariances, from the gaps on the shared curve, in progress, and across the space."""
        shares, lengths, _ = self._unpack(theta)
        along = apart / lengths[1] ** 2 / math.log(8) ** 2
        parts, slopes = _matern(np.stack(np.broadcast_arrays((ahead / lengths[0]) ** 2, along + across, along)))
        parts[2] *= same
        slopes[2] *= same
        scale = shares[:3].reshape(3, *[1] * (parts.ndim - 1))
        return scale * parts, scale * slopes

    def _covariance(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Of the known scores, with what its derivatives are made of."""
        shares, lengths, powers = self._unpack(theta)
        reach = self.at + powers @ self.known.logs
        ahead = reach[:, None] - reach
        parts, slopes = self._parts(theta, ahead, self.apart, np.tensordot(lengths[2:] ** -2, self.gaps, 1), self.same)
        return parts.sum(0) + self.straight + shares[3] * np.eye(len(reach)), parts, slopes, ahead

    def misfit(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log posterior, and its gradient."""
        (covariance, parts, slopes, ahead), (shares, lengths, _) = self._covariance(theta), self._unpack(theta)
        inverse = np.linalg.inv(covariance)
        weights, shift = inverse @ self.residuals, (theta - self.prior) / self.leeway
        value = (self.residuals @ weights + np.linalg.slogdet(covariance)[1] + shift @ shift) / 2
        pull = (inverse - np.outer(weights, weights)) / 2  # the derivative by each covariance
        on_curve = pull * slopes[0] * ahead / lengths[0] ** 2
        by_progress = (pull * (slopes[1] + slopes[2]) * self.apart).sum() / (lengths[1] * math.log(8)) ** 2
        gradient: list[Any] = [
            np.tensordot(parts, pull, 2),
            [shares[3] * np.trace(pull), (on_curve * ahead).sum(), by_progress],
            np.tensordot(self.gaps, pull * slopes[1], 2) / lengths[2:] ** 2,
            -2 * self.known.logs @ on_curve.sum(1),
        ]
        return value, np.concatenate(gradient) + shift / self.leeway

    def relevance(self) -> np.ndarray:
        """How fast the scores change along each name, as a share of the fastest."""
        lengths = self._unpack(self.fitted)[1][2:]
        return (lengths.min() / lengths) ** 2

    def predict(self, points: Sequence[Params]) -> tuple[np.ndarray, np.ndarray]:
        """Each point's expected score at each rung, and the covariances between its rungs."""
        these, (shares, lengths, powers) = self._features(points), self._unpack(self.fitted)
        gaps = cube.squared_gaps(these.places, self.known.places)
        across, same = np.tensordot(lengths[2:] ** -2, gaps, 1)[:, None], (gaps.sum(0) == 0)[:, None]
        reach = self.times + (powers @ these.logs)[:, None]
        ahead = reach[..., None] - (self.at + powers @ self.known.logs)
        cross = self._parts(self.fitted, ahead, (self.times[:, None] - self.at) ** 2, across, same)[0].sum(0)
        cross += these.straight @ self.known.straight.T
        between = self.times[:, None] - self.times
        own = self._parts(self.fitted, between, between**2, np.zeros(1), np.ones(1))[0].sum(0)
        own = own + shares[3] * np.eye(len(self.times)) + these.straight @ these.straight.transpose(0, 2, 1)
        return these.expected + cross @ self.weights, own - cross @ self.inverse @ cross.transpose(0, 2, 1)
