"""Measures what can be believed: it resamples the eval examples of one seed, and compares recipes over seeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its parts load on first use

RESAMPLES = 2000
LEVEL = 0.95
_FEW_PROMPTS = 1000
_AT_ONCE = 100  # resamples; it bounds the memory

Total = Callable[[Sequence[float]], float]  # gives a score from the summed counts of its examples


@dataclass(frozen=True)
class Comparison:
    gain_interval: tuple[float, float]  # of the winner over the untuned model
    tied: list[int]  # the rows that cannot be told from the winner's
    growth: float | None  # how many times the examples it would take to tell half of them, if they differ at all


def compare(
    losses: np.ndarray, untuned: np.ndarray, targets: np.ndarray, groups: np.ndarray, resamples: int = RESAMPLES
) -> Comparison:
    """Runs a paired bootstrap. `losses` has a row for each trial and a column for each example's summed loss.

    Examples that share a prompt are drawn together. Both results allow for the winner being the best of many.
    """
    gains = np.stack([np.bincount(groups, untuned - row) for row in losses])  # by trial and prompt
    counts = np.bincount(groups, targets)  # of targets, by prompt
    prompts = len(counts)
    means = gains.sum(1) / counts.sum()
    winner = int(means.argmax())
    residuals = (gains - means[:, None] * counts) / counts.sum()
    covariance = residuals @ residuals.T
    gap_errors = _gap_errors(covariance)

    random = np.random.RandomState(0)
    t_values = []
    widest_gaps = []
    for start in range(0, resamples, _AT_ONCE):
        drawn = _draw(random, prompts, min(_AT_ONCE, resamples - start))
        totals = drawn @ counts
        drawn_means = drawn @ gains.T / totals[:, None]

        # Each resample picks its own winner, so the interval includes the luck of being picked.
        picked = drawn_means.argmax(1)
        estimate = drawn_means.max(1)
        spread = np.sqrt((drawn * (gains[picked] - estimate[:, None] * counts) ** 2).sum(1)) / totals
        t_values.append((estimate - means[picked]) / np.maximum(spread, 1e-12))

        drawn_gap_errors = gap_errors
        if prompts <= _FEW_PROMPTS:  # the standard errors are then uncertain too, so each resample estimates its own
            drawn_residuals = (gains - drawn_means[:, :, None] * counts) / totals[:, None, None]
            drawn_gap_errors = _gap_errors((drawn_residuals * drawn[:, None]) @ drawn_residuals.transpose(0, 2, 1))
        shifts = drawn_means - means
        widest_gaps.append(((shifts[:, :, None] - shifts[:, None]) / drawn_gap_errors).max((1, 2)))

    standard_error = math.sqrt(covariance[winner, winner])
    high, low = means[winner] - np.quantile(np.concatenate(t_values), [0.025, 0.975]) * standard_error
    chance = np.quantile(np.concatenate(widest_gaps), LEVEL)  # the largest gap that chance makes between two trials
    tied, growth = _ties(means, winner, by_chance=chance * gap_errors[winner])
    return Comparison((float(low), float(high)), tied, growth)


def compare_scores(
    rows: np.ndarray, groups: np.ndarray, total: Total | None = None, sign: float = 1, resamples: int = RESAMPLES
) -> Comparison:
    """Runs a paired bootstrap for any metric. `rows` has the untuned model's examples, then each trial's, best first.

    An example is a score to be averaged, or counts that `total` takes summed: then each resample is scored as a corpus.
    Higher is better, after `sign`.
    """
    examples = len(groups)
    prompts = int(groups.max()) + 1
    means, shifts = _resampled_scores(rows, groups, total, sign, resamples)

    # Right-or-wrong scores can all agree by luck, and then show no spread. As in Bonett and Price's interval for
    # paired shares, two more examples are supposed, one won and one lost by the least that scores differ.
    step = 0.0
    largest_gain = math.inf
    if total is None:
        step = float(np.diff(np.unique(rows)).min(initial=np.ptp(rows) or 1))
        largest_gain = max(np.ptp(rows), step)
    gap_errors = _gap_errors(shifts.T @ shifts / len(shifts) + np.eye(len(rows)) * (step / examples) ** 2)

    z = scipy.stats.norm.ppf((1 + LEVEL) / 2)
    t = scipy.stats.t.ppf((1 + LEVEL) / 2, prompts - 1)
    widening = t / z * math.sqrt(prompts / (prompts - 1))  # for few prompts
    leads = [((shifts[:, [row]] - shifts[:, 1:]) / gap_errors[row, 1:]).max(1) for row in range(1, len(rows))]
    chance = np.quantile(np.max(leads, 0), LEVEL)  # the largest gap that chance makes between two trials
    tied, growth = _ties(means[1:], 0, by_chance=widening * max(z, chance) * gap_errors[1, 1:])

    # The winner is the luckiest of those that it is tied with, so the lower end holds for all of them at once.
    rivals = np.array([0, *tied]) + 1
    luck = np.quantile(((shifts[:, rivals] - shifts[:, [0]]) / gap_errors[0, rivals]).max(1), (1 + LEVEL) / 2)
    gain = means[1] - means[0]
    gain -= np.clip(gain, -step, step) * 2 / (examples + 2)
    error = widening * gap_errors[0, 1]
    low, high = np.clip([gain - max(z, luck) * error, gain + z * error], -largest_gain, largest_gain)
    return Comparison((float(low), float(high)), tied, growth)


def _resampled_scores(
    rows: np.ndarray, groups: np.ndarray, total: Total | None, sign: float, resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each model's score on all examples, and by resample, how far its score there is from that."""
    prompts = int(groups.max()) + 1
    counts = rows
    if total is None:  # a mean is a sum over a count
        counts = np.stack([rows, np.ones_like(rows)], -1)
    sums = np.zeros((prompts, len(rows), counts.shape[2]))
    np.add.at(sums, groups, counts.swapaxes(0, 1))

    def scores_on(drawn: np.ndarray) -> np.ndarray:
        summed = np.tensordot(drawn, sums, 1)
        if total is None:
            return sign * (summed[..., 0] / summed[..., 1])
        return sign * np.array([list(map(total, resample)) for resample in summed.tolist()])

    means = scores_on(np.ones((1, prompts)))[0]
    random = np.random.RandomState(0)
    parts = [scores_on(_draw(random, prompts, _AT_ONCE)) for _ in range(0, resamples, _AT_ONCE)]
    return means, np.concatenate(parts) - means


def _draw(random: np.random.RandomState, prompts: int, resamples: int) -> np.ndarray:
    """Returns, for each resample, how often it holds each prompt."""
    return random.multinomial(prompts, np.full(prompts, 1 / prompts), resamples)


def _ties(means: np.ndarray, winner: int, by_chance: np.ndarray) -> tuple[list[int], float | None]:
    """Returns the rows that are behind by no more than chance explains, and the `growth` of a `Comparison`."""
    behind = means[winner] - means
    tied = [int(row) for row in np.flatnonzero(behind <= by_chance) if row != winner]
    growths = sorted(float(by_chance[row] / behind[row]) ** 2 for row in tied if behind[row] > 1e-12)
    if not growths:
        return tied, None
    return tied, growths[(len(growths) - 1) // 2]


def _gap_errors(covariance: np.ndarray) -> np.ndarray:
    """Returns the standard error of each pair's difference."""
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    return np.sqrt(np.maximum(variances[..., None] + variances[..., None, :] - 2 * covariance, 1e-24))


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Returns Student's interval for the mean over seeds."""
    low, high = np.mean(scores) + scipy.stats.sem(scores) * np.array(scipy.stats.t.interval(LEVEL, len(scores) - 1))
    return float(low), float(high)


def tied_over_seeds(scores: Sequence[Sequence[float]], winner: int) -> list[int]:
    """Returns the recipes that cannot be told from the winner. Each needs two scores or more.

    It takes Tukey's test, which allows for comparing the best with all the others.
    """
    if len(scores) < 2:
        return []
    with np.errstate(all="ignore"):  # equal scores without any spread give NaN, and are tied
        differs = scipy.stats.tukey_hsd(*scores).pvalue[winner] < 1 - LEVEL
    return [index for index in range(len(scores)) if index != winner and not differs[index]]
