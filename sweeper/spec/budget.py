"""What a study may spend, and what its trials have spent: in full trials, or in device-hours."""

import math
from collections.abc import Sequence
from typing import Annotated, Protocol

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from sweeper.errors import InputError
from sweeper.spec.values import Duration, Number, either

ROUNDING = 1e-9
PACE_MARGIN = 1.1  # trials differ in speed, so time is planned with this much to spare

_DURATION = TypeAdapter(Duration)


def _is_duration(text: str) -> str:
    _DURATION.validate_python(text)
    return text


_EXPECTED = "a number of full trials, at least 1, or device time such as 12h"
Budget = Annotated[
    Annotated[Number, Field(ge=1, allow_inf_nan=False)] | Annotated[str, AfterValidator(_is_duration)],
    either(_EXPECTED),
]


def checked_budget(given: float | str | None) -> float | str | None:
    """For one that does not come from a spec."""
    try:
        return None if given is None else TypeAdapter[float | str](Budget).validate_python(given)
    except ValidationError:
        raise InputError(f"budget must be {_EXPECTED}, not {given}.") from None


class Report(Protocol):
    @property
    def progress(self) -> float: ...


class Spender(Protocol):
    progress: float
    lost_progress: float
    cut_at: list[float]
    weight: float

    @property
    def history(self) -> Sequence[Report]: ...

    @property
    def device_seconds(self) -> float: ...


class Ledger:
    """Cost is training really done, so work that a kill undid is paid for again."""

    def __init__(self, budget: float | str | None, trials: Sequence[Spender]) -> None:
        self.trials = trials
        self.counts_time = isinstance(budget, str)
        self.total = _DURATION.validate_python(budget) / 3600 if isinstance(budget, str) else budget
        self.unit = "device_hours" if self.counts_time else "trials"
        furthest = max(trials, key=lambda trial: trial.progress, default=None)
        self.reports = [point.progress for point in furthest.history] if furthest else []
        self.trained = math.fsum(map(self.cost, trials))
        self.redone = self.trained - math.fsum(trial.progress * trial.weight for trial in trials)  # after kills
        self.spent = sum(trial.device_seconds for trial in trials) / 3600 if self.counts_time else self.trained

    def cost(self, trial: Spender) -> float:
        """A script that was cut off may have trained up to its next report."""
        unreported = sum(self.report_after(progress) - progress for progress in trial.cut_at)
        return (trial.progress + trial.lost_progress + unreported) * trial.weight

    def report_after(self, progress: float) -> float:
        """Where a trial is expected to report next: where the furthest one did."""
        return next((at for at in self.reports if at > progress + ROUNDING), 1.0)

    def pace(self) -> float | None:
        """The device-hours of a full trial. Before its first evaluation, a trial's time is mostly loading."""
        evaluated = [trial for trial in self.trials if trial.history]
        trained = sum(map(self.cost, evaluated))
        return sum(trial.device_seconds for trial in evaluated) / 3600 / trained if trained else None

    def left(self) -> float:
        """In full trials."""
        if self.total is None:
            return math.inf
        if not self.counts_time or self.spent >= self.total:
            return self.total - self.spent
        return (self.total - self.spent) / (PACE_MARGIN * pace) if (pace := self.pace()) else math.inf

    def has_room(self, weight: float = 1.0) -> bool:
        """For that much more training, in full trials."""
        return self.left() >= weight - ROUNDING
