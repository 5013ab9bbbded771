"""How fast trials progress, by the number of them that share a GPU."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sweeper.driver.attempt import Attempt

SHORTEST_STRETCH_SECONDS = 1.0  # the driver hears of progress up to a twentieth of a second late
ENOUGH_SECONDS = 10.0  # of each seat, to judge a number of trials by
LEAST_GAIN = 0.25  # of one trial's speed: what another trial must add to the GPU's throughput
_MOST_STRETCHES = 1000


@dataclass(frozen=True)
class _Stretch:
    """The time between two of a trial's reports, in which the same number of trials trained on its GPU."""

    trial: int
    speed: float  # in full trials a second
    seconds: float


@dataclass(frozen=True)
class _Start:
    """Where a stretch began."""

    progress: float
    time: float
    trials: int


@dataclass
class _Watch:
    progress: float  # when it was last looked at
    is_training: bool = False  # until its progress first moves, it is taken to be loading
    start: _Start | None = None


class Throughput:
    def __init__(self) -> None:
        self.watches: WeakKeyDictionary[Attempt, _Watch] = WeakKeyDictionary()
        self.stretches: dict[int, deque[_Stretch]] = defaultdict(lambda: deque(maxlen=_MOST_STRETCHES))

    def observe(self, attempt: Attempt, neighbours: Sequence[Attempt], now: float) -> None:
        trial = attempt.trial
        watch = self._watch(attempt)
        has_moved = trial.progress > watch.progress
        watch.progress = trial.progress
        watch.is_training |= has_moved
        trials = 1 + len(neighbours)
        all_train = all(self._watch(neighbour).is_training for neighbour in neighbours)
        if watch.start and not (all_train and watch.start.trials == trials):
            watch.start = None
        if not (has_moved and all_train):
            return
        if start := watch.start:
            seconds = now - start.time
            if seconds < SHORTEST_STRETCH_SECONDS:
                return
            speed = (trial.progress - start.progress) * trial.weight / seconds
            self.stretches[trials].append(_Stretch(trial.number, speed, seconds))
        watch.start = _Start(trial.progress, now, trials)

    def _watch(self, attempt: Attempt) -> _Watch:
        return self.watches.setdefault(attempt, _Watch(attempt.trial.progress))

    def is_known(self, trials: int) -> bool:
        return sum(stretch.seconds for stretch in self.stretches[trials]) >= ENOUGH_SECONDS * trials

    def rises_at(self, trials: int) -> bool:
        """Tells whether so many on a GPU get enough more done than one fewer do."""
        return trials * self._kept_speed(trials) >= trials - 1 + LEAST_GAIN

    def _kept_speed(self, trials: int) -> float:
        """Returns the share of its speed that a trial keeps when the last of so many joins it.

        Trials differ in speed, so one that was measured both ways is compared with itself.
        """
        before = self._speeds(trials - 1)
        after = self._speeds(trials)
        if both := before.keys() & after.keys():
            return statistics.median(after[number] / before[number] for number in both)
        return statistics.median(after.values()) / statistics.median(before.values())

    def _speeds(self, trials: int) -> dict[int, float]:
        """Returns each trial's median speed, which leaves out its pauses to evaluate, save or compile."""
        by_trial = defaultdict(list)
        for stretch in self.stretches[trials]:
            by_trial[stretch.trial].append(stretch.speed)
        return {number: statistics.median(speeds) for number, speeds in by_trial.items()}
