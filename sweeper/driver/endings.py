"""How an attempt, or a run of the driver, ended: a code that the driver acts on, beside a sentence for people."""

import enum
from dataclasses import dataclass

from sweeper.protocol.messages import State


class Cause(enum.Enum):
    """Why an attempt ended."""

    FINISHED = enum.auto()  # it trained to its end
    ORDERED = enum.auto()  # the driver told it to: the search pruned or parked it, or it ran out of time
    DIVERGED = enum.auto()
    INTERRUPTED = enum.auto()  # the run paused, or its driver was lost
    STOP_REQUESTED = enum.auto()
    KILLED = enum.auto()
    CRASHED = enum.auto()
    CRASHED_COMPILED = enum.auto()  # with compiled layers, which may be to blame
    OUT_OF_MEMORY = enum.auto()
    CROWDED = enum.auto()  # it failed in a way that the other trials on its GPU may have caused
    NO_OBJECTIVE = enum.auto()  # a script exited in order without reporting the study's metric
    CHECKPOINT_LOST = enum.auto()
    WORKER_DID_NOT_START = enum.auto()
    DISK_FULL = enum.auto()
    SCORER_FAILED = enum.auto()
    SCORER_CHANGED = enum.auto()


@dataclass(frozen=True)
class Ending:
    """How an attempt ended, and the state that this leaves its trial in."""

    state: State
    cause: Cause
    sentence: str | None = None
    account: str | None = None  # a scorer's own, which the run's last words give

    @property
    def reason(self) -> str | None:
        """Returns what is stored as the trial's `reason`."""
        return self.sentence if self.account is None else f"{self.sentence}\n{self.account}"


ON_REQUEST = "stopped on request"  # the reason of a trial that `sweeper stop` ended


class HaltCause(enum.Enum):
    """Why a run ended before its study did."""

    SIGNAL = enum.auto()  # also a cluster's warning that it will pre-empt the job
    TIMEOUT = enum.auto()
    STOP_REQUESTED = enum.auto()
    SCORER_CHANGED = enum.auto()  # the run can go on by itself, once the stored answers are scored again
    SCORER_FAILED = enum.auto()
    DISK_FULL = enum.auto()
    NO_WORKERS = enum.auto()
    NO_PROGRESS = enum.auto()
    TRIALS_FAIL = enum.auto()


_NO_FAILURE = (HaltCause.SIGNAL, HaltCause.TIMEOUT, HaltCause.STOP_REQUESTED, HaltCause.SCORER_CHANGED)


@dataclass(frozen=True)
class Halt:
    """How a run ended before its study did."""

    cause: HaltCause
    sentence: str
    signal_number: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.cause not in _NO_FAILURE

    def overrides(self, earlier: "Halt") -> bool:
        """Tells whether it takes the place of an earlier halt. Only one that the run could go on from gives way."""
        return earlier.cause is HaltCause.SCORER_CHANGED and self.cause is not HaltCause.SCORER_CHANGED
