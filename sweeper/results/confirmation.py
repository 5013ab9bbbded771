"""Chooses among finalists that were retrained on new seeds, and says how sure the choice is."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweeper.errors import RunError
from sweeper.results.bounds import Bounds
from sweeper.results.statistics import mean_interval, tied_over_seeds
from sweeper.spec.settings import Spec
from sweeper.store.records import Confirmation, Finalist, TrialRecord
from sweeper.wording import score_text

# Equal scores show no spread. The least and the greatest of six are a 95% interval for the median, whatever it is.
FEWEST_EQUAL_SCORES = 6
_MOST_LISTED = 12  # trials in a sentence


def seed_for(spec: Spec, trial: int, repeat: int) -> int:
    """Returns a seed that no other run has, so that the scores are independent, as the test of differences assumes."""
    return (spec.seed + 1000 * (trial + 1) + repeat) % 2**32


def conclude(spec: Spec, runs: Mapping[int, Sequence[TrialRecord]]) -> Confirmation:
    """Chooses by each finalist's ended `runs`. Its score in the sweep is left out: that one was picked for its luck."""
    finalists = [_finalist(number, its_runs) for number, its_runs in runs.items()]
    steady = [finalist for finalist in finalists if not finalist.diverged]
    if not steady:
        raise RunError("Every finalist diverged on a new seed. Lower the learning rates, or confirm more with --top.")
    if not spec.kind.knows_training and all(len(set(finalist.scores)) == 1 for finalist in steady):
        raise RunError("Every seed gave the same score. Seed your script from $SWEEPER_SEED.")
    steady.sort(key=lambda finalist: spec.objective.cost(statistics.fmean(finalist.scores)))
    tied = tied_over_seeds([finalist.scores for finalist in steady], 0)
    return Confirmation(
        choice=steady[0].number,
        tied=[steady[index].number for index in tied],
        finalists=steady + [finalist for finalist in finalists if finalist.diverged],
    )


def _finalist(number: int, runs: Sequence[TrialRecord]) -> Finalist:
    seeds = [run.seed for run in runs]
    scores = [run.value for run in runs if run.state == "complete" and run.value is not None]
    if diverged := len(runs) - len(scores):
        return Finalist(number, seeds, scores, diverged, mean=None, interval=None)
    return Finalist(number, seeds, scores, diverged, statistics.fmean(scores), list(mean_interval(scores)))


def supported(confirmation: Confirmation, bounds: Bounds) -> Confirmation:
    """Returns what may be shown of a stored confirmation.

    An interval lies within the metric's bounds, and is None where the seeds are too few for one. Where they are too few
    to rank the finalists, all that did not diverge are tied.
    """
    steady = confirmation.steady_finalists
    tied = confirmation.tied
    if not _can_be_ranked(steady, bounds):
        tied = [finalist.number for finalist in steady if finalist.number != confirmation.choice]
    finalists = [replace(finalist, interval=_interval(finalist, bounds)) for finalist in confirmation.finalists]
    return replace(confirmation, tied=tied, finalists=finalists)


def _can_be_ranked(finalists: Sequence[Finalist], bounds: Bounds) -> bool:
    if all(_hides_its_spread(finalist) for finalist in finalists):
        return False
    intervals = [finalist.interval for finalist in finalists if finalist.interval]
    return not any(_is_too_wide(interval, bounds) for interval in intervals)


def _interval(finalist: Finalist, bounds: Bounds) -> list[float] | None:
    if finalist.interval is None or _hides_its_spread(finalist) or _is_too_wide(finalist.interval, bounds):
        return None
    return list(bounds.clipped(finalist.interval))


def _hides_its_spread(finalist: Finalist) -> bool:
    return len(set(finalist.scores)) == 1 and len(finalist.scores) < FEWEST_EQUAL_SCORES


def _is_too_wide(interval: Sequence[float], bounds: Bounds) -> bool:
    """Tells whether it is as wide as all that the metric can be, or with no upper bound, passes the lower."""
    low, high = interval
    if bounds.high == math.inf:
        return low < bounds.low
    return high - low >= bounds.width


def _finalist_line(finalist: Finalist, metric: str) -> str:
    count = len(finalist.seeds)
    start = f"Trial {finalist.number}"
    if finalist.diverged:
        return f"{start} diverged on {finalist.diverged} of {count} new seeds, and is out."
    mean = f"{start}: mean {metric} {score_text(finalist.mean)} over {count} new seeds"
    if finalist.interval:
        low, high = map(score_text, finalist.interval)
        return f"{mean} (95% interval {low} to {high})."
    if _hides_its_spread(finalist):
        return f"{mean}, which all gave that score, and are too few for an interval."
    return f"{mean}, which are too few for an interval. They gave {', '.join(map(score_text, finalist.scores))}."


def sentences(confirmation: Confirmation, metric: str, is_test_shown: bool) -> list[str]:
    """Puts a confirmation in words. It must be as `supported` returns it."""
    lines = [_finalist_line(finalist, metric) for finalist in confirmation.finalists]
    lines += _choice_lines(confirmation)
    if confirmation.test and not is_test_shown:
        scores = ", ".join(f"{name} {score_text(value)}" for name, value in confirmation.test.items())
        lines.append(f"On data.test, trial {confirmation.choice} has {scores}.")
    return lines


def _choice_lines(confirmation: Confirmation) -> list[str]:
    choice = confirmation.choice
    tied = confirmation.tied
    steady = confirmation.steady_finalists
    seeds = min(len(finalist.seeds) for finalist in steady)
    has_few_seeds = seeds == 2 or not all(finalist.interval for finalist in steady)
    if tied and has_few_seeds:
        return [
            f"Trial {choice} has the best mean, but {seeds} seeds are too few to tell it from {trials_text(tied)}. "
            "With more --seeds, sweeper confirm trains only the new ones."
        ]
    if tied:
        return [f"Trial {choice} has the best mean, but cannot be told apart from {trials_text(tied)}."]
    if len(confirmation.finalists) > 1:
        return [f"Trial {choice} is better than the other finalists."]
    return []


def trials_text(numbers: Sequence[int]) -> str:
    """Returns a text such as "trial 3" or "trials 3, 5", and shortens a long one."""
    noun = "trials" if len(numbers) > 1 else "trial"
    text = f"{noun} {', '.join(map(str, numbers[:_MOST_LISTED]))}"
    if len(numbers) > _MOST_LISTED:
        text += f" and {len(numbers) - _MOST_LISTED} more"
    return text
