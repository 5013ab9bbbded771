"""How many trials run on each GPU at once."""

import time
from collections.abc import Collection, Iterator, Sequence

import psutil

from sweeper.driver.attempt import Attempt
from sweeper.driver.kinds import Setup
from sweeper.driver.sharing.crowding import Crowding
from sweeper.driver.sharing.throughput import Throughput
from sweeper.driver.slots import SlotManager
from sweeper.sizing.estimate import trials_that_fit

DECIDE_EVERY_SECONDS = 0.5
HOST_MARGIN = 1.5  # over what a worker holds of the host's memory


class Sharing:
    """Keeps one limit for all of this driver's GPUs. No trial is ended when it falls: fewer start."""

    def __init__(self, setup: Setup, managers: Sequence[SlotManager]) -> None:
        self.setup = setup
        self.managers = managers
        self.seats = max(slot.seats for slot in setup.slots)
        self.is_auto = setup.spec.resources.trials_per_device == "auto"
        self.crowding = Crowding()
        self.throughput = Throughput()
        self.peak_bytes = 0  # the most that a trial of this run has taken
        self.tried = 1  # the limit that `auto` has come to
        self.has_levelled_off = False
        self.decided_at = 0.0
        self.trials_per_device = self._limit()

    @property
    def trials_at_once(self) -> int:
        return sum(min(slot.seats, self.trials_per_device) for slot in self.setup.slots)

    def emptiest_first(self) -> Iterator[SlotManager]:
        """Yields the free seats. Each is chosen only when it is asked for, and so after the last one was filled."""
        free = [manager for manager in self.managers if manager.is_free and manager.seat < self.trials_per_device]
        while free:
            manager = min(free, key=lambda manager: sum(not other.is_free for other in manager.neighbours))
            free.remove(manager)
            yield manager

    def observe(self, manager: SlotManager, attempt: Attempt) -> None:
        """Learns from an attempt that was just listened to."""
        if self.seats == 1:
            return
        self.peak_bytes = max(self.peak_bytes, attempt.peak_bytes or 0)
        if self.is_auto:
            self.throughput.observe(attempt, manager.running_neighbours(), time.monotonic())
        if attempt.ending:
            self.crowding.note(attempt.trial, attempt.ending)
            self.trials_per_device = self._limit()

    def decide(self, open_trials: Collection[int]) -> None:
        if self.seats == 1 or time.monotonic() - self.decided_at < DECIDE_EVERY_SECONDS:
            return
        self.decided_at = time.monotonic()
        self.crowding.keep_only(open_trials)
        if self.is_auto and not self.has_levelled_off and self.throughput.is_known(self.tried):
            self._climb()
        self.trials_per_device = self._limit()

    def _climb(self) -> None:
        if self.tried > 1 and not self.throughput.rises_at(self.tried):
            self.tried -= 1
            self.has_levelled_off = True
        elif self.tried < min(self.seats, self._fitting()) and self._host_has_room():
            self.tried += 1

    def _limit(self) -> int:
        limit = self.seats
        if self.is_auto:
            limit = min(self.tried, self._fitting())
        return min([limit, *self.crowding.limits()])

    def _fitting(self) -> int:
        """Returns how many of the largest trial fit on the smallest GPU. That is one while either size is unknown."""
        sizes = [gpu.memory_bytes for slot in self.setup.slots for gpu in slot.gpus]
        if not (sizes and self.peak_bytes):
            return 1
        return trials_that_fit(self.peak_bytes, self.setup.spec.resources.capped(min(sizes)))

    def _host_has_room(self) -> bool:
        """Tells whether this host's memory holds one more worker for each GPU."""
        largest = max((manager.worker.resident_bytes() for manager in self.managers if manager.worker), default=0)
        return bool(HOST_MARGIN * largest * len(self.setup.slots) < psutil.virtual_memory().available)
