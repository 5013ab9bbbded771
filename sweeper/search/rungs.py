"""The rungs: those of a trial's evaluations at which `auto` decides."""

import bisect
import math
from collections.abc import Sequence

from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

MOST_RUNGS = 6


def rungs_of(spec: Spec) -> list[float]:
    """Returns the fractions at which trials are evaluated, or of many, those nearest to each halving."""
    fractions = spec.sweep.evaluate_at
    if len(fractions) <= MOST_RUNGS:
        return fractions
    return sorted({min(fractions, key=lambda at: abs(math.log2(at) + halvings)) for halvings in range(MOST_RUNGS - 1)})


def rungs_passed(rungs: Sequence[float], progress: float) -> int:
    return bisect.bisect(rungs, progress + 1e-9)


def rungs_evaluated(rungs: Sequence[float], trial: TrialRecord) -> int:
    """Returns how many rungs the trial had passed at its last evaluation."""
    progress = trial.history[-1].progress if trial.history else 0
    return rungs_passed(rungs, progress)
