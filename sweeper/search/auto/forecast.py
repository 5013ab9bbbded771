"""Forecasts learning curves from the evaluations so far, with a Gaussian process.

A score is modelled as a straight trend plus two parts. One is a single curve that all trials follow, each at a speed
set by its hyperparameters: that is why a fast trial's early scores foretell a slow trial's late ones. The other is
whatever else the hyperparameters and progress explain. The speeds and the share of each part are fitted anew for every
decision, so early ranks count only as far as they have held in this study.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its parts load on first use

from sweeper.protocol.messages import Params
from sweeper.search.auto import cube
from sweeper.spec.settings import Spec

Query = tuple[Params, float]  # a point, and a progress

# Before any evidence, speed goes with these powers of the hyperparameters: more steps or larger ones.
_POWERS = {"learning_rate": 0.7, "lr": 0.7, "epochs": 1.0, "batch_size": -0.9}
_TREND_VARIANCE = 0.3  # of each slope across the space; it lets a trend carry on into corners that nobody has tried


@dataclass(frozen=True)
class _Features:
    places: list[np.ndarray]  # progress, then each name, in the unit cube
    logs: np.ndarray  # the log of progress, then what each name's power multiplies

    @property
    def offsets(self) -> np.ndarray:
        """From the middle of the space. Progress runs from -1, at an eighth, to 0."""
        return np.hstack([self.places[0] + 0.5, *(place - 0.5 for place in self.places[1:])])


class Forecast:
    def __init__(self, spec: Spec, queries: Sequence[Query], scores: Sequence[float]) -> None:
        """Lower scores are better."""
        self.space = spec.search
        self.known = self._features(queries)
        self.gaps = cube.squared_gaps(self.known.places, self.known.places)
        self.trend = _TREND_VARIANCE * self.known.offsets @ self.known.offsets.T
        # On a log scale above the best, so that the last percent counts as much as the first fifty.
        below = 0.2 * (float(np.median(scores)) - min(scores)) or 1.0
        self.floor = min(scores) - max(below, 1e-12 * abs(min(scores)))  # any less would be lost in rounding
        warped = np.log(np.array(scores) - self.floor)
        self.centre, self.scale = warped.mean(), max(warped.std(), 0.5)
        self.targets = (warped - self.centre) / self.scale
        # The logs of both parts' variances, the noise, and the length scales; then the powers.
        count = len(self.space)
        self.prior = np.append(
            np.log([1, 0.4, 0.01, 2, 1, *[1] * count]), [_POWERS.get(name, 0) for name in self.space]
        )
        self.leeway = np.array([1.0] * (5 + count) + [0.3 if name in _POWERS else 1.0 for name in self.space])
        bounds = scipy.optimize.Bounds(self.prior - 3 * self.leeway, self.prior + 3 * self.leeway)
        self.fitted = scipy.optimize.minimize(
            self._misfit, self.prior, jac=True, bounds=bounds, options={"maxiter": 10}
        ).x
        self.inverse = np.linalg.inv(self._covariance(self.fitted)[0])

    def _features(self, queries: Sequence[Query]) -> _Features:
        points = [params for params, _ in queries]
        progress = np.log([max(progress, 1e-3) for _, progress in queries])
        places = cube.positions(self.space, points)
        logs = [progress]
        for name, place in zip(self.space, places, strict=True):
            if name in _POWERS and place.shape[1] == 1:
                logs.append(
                    np.log([max(point[name], 1e-12) if cube.is_number(point[name]) else 1.0 for point in points])
                )
            else:
                logs.append(place[:, 0] * (place.shape[1] == 1))
        return _Features([progress[:, None] / math.log(8), *places], np.stack(logs))

    def _parts(self, theta: np.ndarray, these: _Features, gaps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Both parts' Matérn covariances with the known points, and what their derivatives are made of."""
        lengths, powers = np.exp(theta[3 : -len(self.space)]), np.append(1.0, theta[-len(self.space) :])
        ahead = ((powers @ these.logs)[:, None] - powers @ self.known.logs) / lengths[0]
        scaled = gaps / lengths[1:, None, None] ** 2
        distance = np.sqrt(5 * np.stack([ahead**2, scaled.sum(0)]))
        decay = np.exp(theta[:2])[:, None, None] * np.exp(-distance)
        return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay, ahead, scaled

    def _covariance(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the known scores, with its derivative by each element of `theta`."""
        parts, slopes, ahead, scaled = self._parts(theta, self.known, self.gaps)
        noise, logs = np.exp(theta[2]) * np.eye(len(self.targets)), self.known.logs[1:]
        by_power = -slopes[0] * ahead * (logs[:, :, None] - logs[:, None]) / np.exp(theta[3])
        return parts.sum(0) + self.trend + noise, np.concatenate(
            [parts, [noise, slopes[0] * ahead**2], slopes[1] * scaled, by_power]
        )

    def _misfit(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log posterior, and its gradient."""
        covariance, derivatives = self._covariance(theta)
        inverse = np.linalg.inv(covariance)
        weights, shift = inverse @ self.targets, (theta - self.prior) / self.leeway
        value = (self.targets @ weights + np.linalg.slogdet(covariance)[1] + shift @ shift) / 2
        return value, (derivatives * (inverse - np.outer(weights, weights))).sum((1, 2)) / 2 + shift / self.leeway

    def _with_known(self, these: _Features) -> np.ndarray:
        parts = self._parts(self.fitted, these, cube.squared_gaps(these.places, self.known.places))[0]
        return np.asarray(parts.sum(0) + _TREND_VARIANCE * these.offsets @ self.known.offsets.T)

    def outlook(self, queries: Sequence[Query], to_beat: float) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the chance of a score below `to_beat`, and the improvement to expect."""
        these = self._features(queries)
        cross = self._with_known(these)
        solved = cross @ self.inverse
        unexplained = np.exp(self.fitted[:3]).sum() + _TREND_VARIANCE * (these.offsets**2).sum(1)
        deviation = np.sqrt(np.maximum(unexplained - (cross * solved).sum(1), 1e-9))
        margin = ((math.log(to_beat - self.floor) - self.centre) / self.scale - solved @ self.targets) / deviation
        chance = scipy.special.ndtr(margin)
        return chance, deviation * (margin * chance + np.exp(-(margin**2) / 2) / math.sqrt(2 * math.pi))

    def relevance(self, points: Sequence[Params]) -> np.ndarray:
        """How far the forecast moves when each name alone is changed, as a share of the most."""
        swapped = [[a | {name: b[name]} for a, b in zip(points, points[::-1], strict=True)] for name in self.space]
        these = self._features([(point, 0.5) for batch in (points, *swapped) for point in batch])
        means = (self._with_known(these) @ self.inverse @ self.targets).reshape(-1, len(points))
        moves = np.abs(means[1:] - means[0]).mean(1)
        return np.asarray(moves / (moves.max() or 1))
