"""What can be believed: resampling eval examples for one seed's trials, and comparing recipes over seeds."""

import math
from collections.abc import Callable, Sequence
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
    growth: float | None  # how many times the examples it would take to tell half of them, if they differ at all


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
    return Comparison((float(low), float(high)), *_ties(means, winner, chance * gaps[winner]))


def compare_scores(
    rows: np.ndarray,
    groups: np.ndarray,
    total: Callable[[Sequence[float]], float] | None = None,
    sign: float = 1,
    resamples: int = RESAMPLES,
) -> Comparison:
    """A paired bootstrap for any metric. `rows` holds the untuned model's examples, and then each trial's, best first.

    An example is a score to be averaged, or counts that `total` takes summed: then each resample is scored as a corpus.
    Higher is better, after `sign`.
    """
    examples, size = len(groups), int(groups.max()) + 1
    # Right-or-wrong scores can all agree by luck, and then show no spread. As in Bonett and Price's interval for
    # paired shares, two more examples are supposed, one won and one lost by the least that scores differ.
    step = 0.0 if total else float(np.diff(np.unique(rows)).min(initial=np.ptp(rows) or 1))
    sums = np.zeros((size, len(rows), rows.shape[2] if total else 2))
    np.add.at(sums, groups, (rows if total else np.stack([rows, np.ones_like(rows)], -1)).swapaxes(0, 1))

    def scored(drawn: np.ndarray) -> np.ndarray:
        summed = np.tensordot(drawn, sums, 1)
        found = [list(map(total, each)) for each in summed.tolist()] if total else summed[..., 0] / summed[..., 1]
        return sign * np.array(found)

    random, means = np.random.RandomState(0), scored(np.ones((1, size)))[0]
    parts = (random.multinomial(size, np.full(size, 1 / size), 100) for _ in range(0, resamples, 100))
    shifts = np.concatenate(list(map(scored, parts))) - means
    gaps = _gap_errors(shifts.T @ shifts / len(shifts) + np.eye(len(rows)) * (step / examples) ** 2)
    usual = scipy.stats.norm.ppf((1 + LEVEL) / 2)
    wider = scipy.stats.t.ppf((1 + LEVEL) / 2, size - 1) / usual * math.sqrt(size / (size - 1))  # with few prompts
    widest = np.max([((shifts[:, [row]] - shifts[:, 1:]) / gaps[row, 1:]).max(1) for row in range(1, len(rows))], 0)
    tied, growth = _ties(means[1:], 0, wider * max(usual, np.quantile(widest, LEVEL)) * gaps[1, 1:])
    # The winner is the luckiest of those that it is tied with, so the lower end holds for all of them at once.
    rivals = np.array([0, *tied]) + 1
    luck = np.quantile(((shifts[:, rivals] - shifts[:, [0]]) / gaps[0, rivals]).max(1), (1 + LEVEL) / 2)
    gain, error, most = means[1] - means[0], wider * gaps[0, 1], math.inf if total else max(np.ptp(rows), step)
    gain -= np.clip(gain, -step, step) * 2 / (examples + 2)
    low, high = np.clip([gain - max(usual, luck) * error, gain + usual * error], -most, most)
    return Comparison((float(low), float(high)), tied, growth)


def _ties(means: np.ndarray, winner: int, by_chance: np.ndarray) -> tuple[list[int], float | None]:
    behind = means[winner] - means
    tied = [int(row) for row in np.flatnonzero(behind <= by_chance) if row != winner]
    growths = sorted(float(by_chance[row] / behind[row]) ** 2 for row in tied if behind[row] > 1e-12)
    return tied, growths[(len(growths) - 1) // 2] if growths else None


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
