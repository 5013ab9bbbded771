"""How the driver starts a trial, and makes sense of its end: one module for each kind."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Request, State
from sweeper.search.trials import Earlier
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

Outcome = tuple[State, str | None]  # and the reason


@dataclass(frozen=True)
class Setup(abc.ABC):
    """What this run's trials have in common."""

    spec: Spec
    workdir: Path
    slots: list[Slot]
    data_path: Path | None = None
    data_digest: str | None = None
    model_commit: str | None = None
    hidden_size: int | None = None
    examples: int | None = None  # in the training data
    earlier: Sequence[Earlier] = ()
    questions: Sequence[Question] = ()
    loss_sets: Mapping[str, Path] = field(default_factory=dict)
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # of the metrics
    untuned: Mapping[str, Untuned] = field(default_factory=dict)  # by variant, where a parent study has measured it

    @property
    def parts(self) -> Mapping[str, "Setup"]:
        """By variant, where each has its own model and tokens."""
        return {"": self}

    def of(self, variant: str) -> "Setup":
        return self

    def shares_worker(self, variant: str, other: str) -> bool:
        return True

    def reuses_worker(self, trial: TrialRecord) -> bool:
        return False

    @abc.abstractmethod
    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request: ...

    @abc.abstractmethod
    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job: ...

    @abc.abstractmethod
    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash: ...

    @abc.abstractmethod
    def out_of_memory(self, trial: TrialRecord) -> Outcome: ...

    @abc.abstractmethod
    def has_saved(self, attempt: Attempt) -> bool:
        """Whether an attempt that is over ended with a checkpoint. The trial then records it."""

    @abc.abstractmethod
    def will_save(self, attempt: Attempt) -> bool:
        """Whether an attempt that was told to pause is worth waiting for."""

    def fit(self, trial: TrialRecord, slot: Slot, others: Iterable[TrialRecord]) -> None:  # noqa: B027
        """Chooses how the trial uses the slot's memory."""

    def clean_exit(self, attempt: Attempt) -> Outcome | None:
        """The outcome, if the trial ended in order though it sent no `Finished`."""
        return None
