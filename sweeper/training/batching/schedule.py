"""Which examples make each optimiser step, and how they are dealt to ranks and micro-batches."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StepSchedule:
    """The order of examples. It depends on the hyperparameters and the seed alone, never on the devices."""

    examples: int
    batch_size: int
    epochs: float
    seed: int
    max_steps: int | None = None  # in place of the epochs

    @property
    def total(self) -> int:
        """How many examples the whole trial sees."""
        if self.max_steps:
            epochs, steps = divmod(self.max_steps, self.steps_per_epoch)
            return epochs * self.examples + steps * self.batch_size
        return max(1, round(self.examples * self.epochs))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.total, self.examples)
        return whole * self.steps_per_epoch + math.ceil(rest / self.batch_size)

    def seen(self, steps: int) -> int:
        """Returns how many examples have been seen once `steps` steps are done."""
        epoch, step = divmod(steps, self.steps_per_epoch)
        return min(epoch * self.examples + step * self.batch_size, self.total)

    def progress(self, steps: int) -> float:
        return self.seen(steps) / self.total

    def steps_to(self, fraction: float) -> int:
        """Returns the first step at or past that fraction."""
        return bisect.bisect_left(range(self.steps), fraction - 1e-9, lo=1, key=self.progress)

    def rows(self, step: int) -> np.ndarray:
        epoch = step // self.steps_per_epoch
        start = self.seen(step) - epoch * self.examples
        end = self.seen(step + 1) - epoch * self.examples
        return _order(self.examples, self.seed, epoch)[start:end]

    def crosses(self, steps: int, fractions: Sequence[float]) -> bool:
        """Tells whether `steps` is the first step at or past one of the fractions."""
        return any(self.progress(steps - 1) < fraction - 1e-9 <= self.progress(steps) for fraction in fractions)


@functools.lru_cache(maxsize=2)  # steps are reported after the next epoch may have begun
def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(examples)


def deal(
    rows: np.ndarray, lengths: np.ndarray, rank: int, world_size: int, micro_batch_size: int, border: int | None = None
) -> list[np.ndarray]:
    """Returns this rank's micro-batches, longest first and of like lengths, so that little is padding.

    Every rank gets the same number of them, or its peers would wait for ever. One may be empty. None holds both an
    example that is longer than `border` and one that is not.
    """
    by_length = rows[np.argsort(-lengths[rows], kind="stable")]
    groups = np.split(by_length, [np.count_nonzero(lengths[rows] > (border or 0))])
    micro_batches = []
    for group in filter(len, groups):
        count = math.ceil(len(group) / (world_size * micro_batch_size))
        micro_batches += np.array_split(group[rank::world_size], count)
    return micro_batches
