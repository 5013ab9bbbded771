"""What a study's trials have spent: in full trials, or in device-hours."""

import math
from collections.abc import Sequence

from sweeper.spec.budget import device_hours
from sweeper.store.records import TrialRecord

ROUNDING = 1e-9
PACE_MARGIN = 1.1  # trials differ in speed, so time is planned with this much to spare


class Ledger:
    """Adds up the training that was really done, so work that a kill undid is paid for again."""

    def __init__(self, budget: float | str | None, trials: Sequence[TrialRecord]) -> None:
        self.trials = trials
        self.reports: list[float] = []  # the progress at each evaluation of the furthest trial
        if trials:
            furthest = max(trials, key=lambda trial: trial.progress)
            self.reports = [point.progress for point in furthest.history]
        self.trained = math.fsum(map(self.cost, trials))
        self.redone = self.trained - math.fsum(trial.progress * trial.weight for trial in trials)  # after kills

        self.counts_time = isinstance(budget, str)
        self.total: float | None
        if isinstance(budget, str):
            self.unit = "device_hours"
            self.total = device_hours(budget)
            self.spent = sum(trial.device_seconds for trial in trials) / 3600
        else:
            self.unit = "trials"
            self.total = budget
            self.spent = self.trained

    def cost(self, trial: TrialRecord) -> float:
        """Returns what a trial has trained. A script that was cut off may have trained up to its next report."""
        unreported = sum(self.report_after(progress) - progress for progress in trial.cut_at)
        return (trial.progress + trial.lost_progress + unreported) * trial.weight

    def report_after(self, progress: float) -> float:
        """Returns where a trial is expected to report next, which is where the furthest one did."""
        return next((at for at in self.reports if at > progress + ROUNDING), 1.0)

    def pace(self) -> float | None:
        """Returns the device-hours of a full trial. Before its first evaluation, a trial's time is mostly loading."""
        evaluated = [trial for trial in self.trials if trial.history]
        trained = sum(map(self.cost, evaluated))
        if not trained:
            return None
        return sum(trial.device_seconds for trial in evaluated) / 3600 / trained

    def left(self) -> float:
        """Returns what is left in full trials. That is infinite without a budget, and until the pace is known."""
        if self.total is None:
            return math.inf
        unspent = self.total - self.spent
        if not self.counts_time or self.spent >= self.total:
            return unspent
        pace = self.pace()
        if not pace:
            return math.inf
        return unspent / (PACE_MARGIN * pace)

    def has_room(self, weight: float = 1.0) -> bool:
        """Tells whether the budget holds that many more full trials."""
        return self.left() >= weight - ROUNDING
