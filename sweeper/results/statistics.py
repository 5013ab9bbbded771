"""What can be believed: resampling eval examples for one seed's trials, and comparing recipes over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its parts load on first use

RESAMPLES = 2000
LEVEL = 0.95
_FEW_PROMPTS = 1000


@dataclass(frozen=True)
class Comparison:
    gain_interval: tuple[float, float]  # of the winner over the untuned model
    tied: list[int]  # the rows that cannot be told from the winner's


def compare(
    losses: np.ndarray, untuned: np.ndarray, targets: np.ndarray, groups: np.ndarray, resamples: int = RESAMPLES
) -> Comparison:
    """A paired bootstrap. `losses` has a row for each trial and a column for each example's summed loss.

    Examples that share a prompt are drawn together. Both results allow for the winner being the best of many.
    """
    gains = np.stack([np.bincount(groups, untuned - row) for row in losses])
    counts, size = np.bincount(groups, targets), int(groups.max()) + 1
    means = gains.sum(1) / counts.sum()
    winner = int(means.argmax())
    residuals = (gains - means[:, None] * counts) / counts.sum()
    covariance = residuals @ residuals.T
    gaps = _gap_errors(covariance)
    random, errors, widest = np.random.RandomState(0), [], []
    for start in range(0, resamples, 100):  # in parts, to bound memory
        drawn = random.multinomial(size, np.full(size, 1 / size), min(100, resamples - start))
        totals = drawn @ counts
        again = drawn @ gains.T / totals[:, None]
        # Each resample picks its own winner, so the interval includes the luck of being picked.
        picked = again.argmax(1)
        estimate = again.max(1)
        spread = np.sqrt((drawn * (gains[picked] - estimate[:, None] * counts) ** 2).sum(1)) / totals
        errors.append((estimate - means[picked]) / np.maximum(spread, 1e-12))
        shift = again - means
        own_gaps = gaps
        if size <= _FEW_PROMPTS:  # the standard errors are then uncertain too, so each resample estimates its own
            own = (gains - again[:, :, None] * counts) / totals[:, None, None]
            own_gaps = _gap_errors((own * drawn[:, None]) @ own.transpose(0, 2, 1))
        widest.append(((shift[:, :, None] - shift[:, None]) / own_gaps).max((1, 2)))
    high, low = means[winner] - np.quantile(np.concatenate(errors), [0.025, 0.975]) * math.sqrt(
        covariance[winner, winner]
    )
    chance = np.quantile(np.concatenate(widest), LEVEL)  # the largest gap that chance makes between any two trials
    tied = np.flatnonzero(means[winner] - means <= chance * gaps[winner])
    return Comparison((float(low), float(high)), [int(row) for row in tied if row != winner])


def _gap_errors(covariance: np.ndarray) -> np.ndarray:
    """The standard error of each pair's difference."""
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    return np.sqrt(np.maximum(variances[..., None] + variances[..., None, :] - 2 * covariance, 1e-24))


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Student's interval for the mean over seeds."""
    low, high = np.mean(scores) + scipy.stats.sem(scores) * np.array(scipy.stats.t.interval(LEVEL, len(scores) - 1))
    return float(low), float(high)


def tied_over_seeds(scores: Sequence[Sequence[float]], winner: int) -> list[int]:
    """Tukey's test, which allows for comparing the best with all the others. Each recipe needs two scores or more."""
    if len(scores) < 2:
        return []
    with np.errstate(all="ignore"):  # equal scores without any spread give NaN, and are tied
        differs = scipy.stats.tukey_hsd(*scores).pvalue[winner] < 1 - LEVEL
    return [index for index in range(len(scores)) if index != winner and not differs[index]]
