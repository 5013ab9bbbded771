"""How the driver starts a trial, and makes sense of its end: one module for each kind."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.endings import Ending
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Request
from sweeper.search.trials import Earlier
from sweeper.sizing.estimate import Shape
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord


@dataclass(frozen=True, kw_only=True)
class ReadyVariant:
    """A variant of the built-in trainer whose model and tokens have been found and checked."""

    key: str
    label: str
    spec: Spec  # with all that depends on the machine or the model settled
    model_path: Path
    model_commit: str
    data_path: Path
    data_digest: str
    hidden_size: int | None
    examples: int  # in the training data
    longest: int  # tokens in the longest example
    target_share: float = 1.0  # of the training tokens
    shape: Shape | None = None  # with the space's largest adapters
    parameters: int = 0  # counted only where variants are weighed against each other
    questions: Sequence[Question] = ()
    loss_sets: Mapping[str, Path] = field(default_factory=dict)  # by metric, the folder of its tokens
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # of the metrics, on these tokens


@dataclass(frozen=True)
class Setup(abc.ABC):
    """What this run's trials have in common."""

    spec: Spec
    workdir: Path
    slots: list[Slot]
    variants: Mapping[str, ReadyVariant] = field(default_factory=dict)  # by key. A script's need no setting up
    faults: Mapping[str, str] = field(default_factory=dict)  # by key, why the others could not be set up
    eval_rows: str | None = None  # the name of the folder with the rows that searched variants share
    # What stands for the model, the data and the metrics in the whole study's identity.
    model_commit: str | None = None
    data_digest: str | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    earlier: Sequence[Earlier] = ()
    untuned: Mapping[str, Untuned] = field(default_factory=dict)  # by variant, where a parent study has measured it
    complete_at: float = 1.0  # the share of its schedule at which a trial is complete

    @property
    def question_count(self) -> int:
        """Returns how many questions a model answers, which is the same for every variant."""
        return next((len(variant.questions) for variant in self.variants.values()), 0)

    def shares_worker(self, variant: str, other: str) -> bool:
        """Tells whether a worker that has run a trial of one of these variants can run one of the other."""
        return True

    def reuses_worker(self, trial: TrialRecord) -> bool:
        """Tells whether the trial's worker stays for another trial."""
        return False

    @abc.abstractmethod
    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request: ...

    @abc.abstractmethod
    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job: ...

    @abc.abstractmethod
    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash: ...

    @abc.abstractmethod
    def out_of_memory(self, trial: TrialRecord) -> Ending: ...

    @abc.abstractmethod
    def has_saved(self, attempt: Attempt) -> bool:
        """Tells whether an attempt that is over ended with a checkpoint. The trial then records it."""

    @abc.abstractmethod
    def will_save(self, attempt: Attempt) -> bool:
        """Tells whether an attempt that was told to pause is worth waiting for."""

    def fit(self, trial: TrialRecord, slot: Slot, others: Iterable[TrialRecord]) -> None:  # noqa: B027
        """Chooses how the trial uses the slot's memory."""

    def clean_exit(self, attempt: Attempt) -> Ending | None:
        """Returns the ending, if the trial ended in order though it sent no `Finished`."""
        return None
