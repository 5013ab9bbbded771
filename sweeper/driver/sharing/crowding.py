"""What the trials that failed beside others show about how many fit on a GPU."""

from collections.abc import Collection

from sweeper.driver.endings import Cause, Ending
from sweeper.store.records import TrialRecord


class Crowding:
    def __init__(self) -> None:
        self.needed: dict[int, int] = {}  # by a crowded trial's number, how many may be on its GPU when it runs again
        self.worked: list[int] = []  # the limits under which such trials then got through

    def note(self, trial: TrialRecord, ending: Ending) -> None:
        """Learns from the way in which an attempt ended."""
        if ending.cause is Cause.CROWDED:
            present = trial.spans[-1].most_neighbours + 1
            if trial.number in self.needed:  # one fewer was not enough, and each try costs a start
                self.needed[trial.number] = present // 2
            else:
                self.needed[trial.number] = present - 1
        elif ending.cause in (Cause.OUT_OF_MEMORY, Cause.CRASHED):  # its neighbours were not to blame
            self.needed.pop(trial.number, None)
        elif trial.number in self.needed and (trial.parked or not trial.is_open):
            self.worked.append(self.needed.pop(trial.number))

    def keep_only(self, open_trials: Collection[int]) -> None:
        """Forgets the trials that were ended without another attempt, or by another driver."""
        self.needed = {number: limit for number, limit in self.needed.items() if number in open_trials}

    def limits(self) -> list[int]:
        """Returns the limits that hold now. One large trial sets none for the rest of the run, but a second does."""
        return [*self.needed.values(), *sorted(self.worked)[1:]]
