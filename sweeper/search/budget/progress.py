"""How far a stored study has got with its budget and its count of trials, and how long the rest will take."""

import math
import statistics
from collections.abc import Sequence

from sweeper.search.budget.exemptions import has_room_for_a_trial
from sweeper.search.budget.ledger import Ledger
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import past_limit
from sweeper.wording import Spending

_PRUNED_SHARE = 0.3  # about how much of a full trial the average one trains under a pruner


def has_room(study: StudyRecord, trials: Sequence[TrialRecord]) -> bool:
    """Tells whether the count of trials and the budget both hold another trial."""
    if len(trials) >= study.target:
        return False
    if study.budget is None:
        return True
    complete = [trial for trial in trials if trial.state == "complete"]
    variants = study.sound_variants or study.spec.variants
    return has_room_for_a_trial(
        study.spec,
        Ledger(study.budget, trials),
        weight=min(study.weight_of(variant.key, {}) for variant in variants),
        has_winner=any(not past_limit(study, trial) for trial in complete),
        has_complete=bool(complete),
    )


def is_finished(study: StudyRecord, trials: Sequence[TrialRecord]) -> bool:
    return not any(trial.is_open for trial in trials) and not has_room(study, trials)


def planned(study: StudyRecord, trials: Sequence[TrialRecord]) -> int:
    """Returns how many trials the study will have in all. Under a budget, only those so far are certain."""
    if study.budget is not None:
        return len(trials)
    return max(int(study.target), len(trials))


def spending(study: StudyRecord, trials: Sequence[TrialRecord]) -> Spending:
    ledger = Ledger(study.budget, trials)
    return Spending(budget=ledger.total, spent=round(ledger.spent, 9), budget_unit=ledger.unit)


def seconds_left(study: StudyRecord, trials: Sequence[TrialRecord], slots: int) -> float | None:
    """Estimates how long the study still takes on so many slots, or returns None while its pace is unknown."""
    unstarted = max(0, study.target - len(trials))
    if study.budget is None:
        pace = _seconds_per_trial(trials)
        if pace is None:
            return None
        work = unstarted + sum(1 - trial.progress for trial in trials if trial.is_open and not trial.parked)
    else:
        ledger = Ledger(study.budget, trials)
        if not ledger.trained or ledger.left() == math.inf:
            return None
        pace = sum(trial.seconds for trial in trials) / ledger.trained
        most = unstarted + sum(1 - trial.progress for trial in trials if trial.is_open)
        work = max(0, min(ledger.left(), most))
    return pace * work / max(1, min(slots, work))


def work_ahead(study: StudyRecord, trials: Sequence[TrialRecord]) -> tuple[float, float | None]:
    """Returns about how many full trials are yet to start, and the seconds that are left of a budget of device time."""
    ledger = Ledger(study.budget, trials)
    unstarted = float(max(0, study.target - len(trials)))
    if study.spec.sweep.pruner != "none":
        unstarted *= _PRUNED_SHARE
    seconds = None
    if ledger.counts_time and ledger.total is not None:
        seconds = 3600 * (ledger.total - ledger.spent)
    return max(0.0, min(unstarted, ledger.left() - 1)), seconds


def _seconds_per_trial(trials: Sequence[TrialRecord]) -> float | None:
    """Returns the mean time of the trials that ended, or before any has, what those that run are heading for."""
    seconds = [trial.seconds for trial in trials if trial.state in ("complete", "pruned", "diverged")]
    if not seconds:
        seconds = [trial.seconds / trial.progress for trial in trials if trial.is_open and trial.progress > 0]
    if not seconds:
        return None
    return statistics.fmean(seconds)
