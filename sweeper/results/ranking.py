"""Which trials are best."""

from collections.abc import Iterable

from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord


def ranked(spec: Spec, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """The complete trials, best first: no other can win."""
    sign = -1 if spec.maximize else 1
    complete = (trial for trial in trials if trial.state == "complete")
    return sorted(complete, key=lambda trial: (sign * (trial.value or 0.0), trial.number))
