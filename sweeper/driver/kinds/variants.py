"""Trials of the built-in trainer whose model, data or method is searched: a setup for each variant."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from sweeper.driver.kinds import Outcome, Setup
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Request
from sweeper.store.records import TrialRecord


@dataclass(frozen=True)
class VariantsSetup(BuiltInSetup):
    variants: Mapping[str, BuiltInSetup] = field(default_factory=dict)  # by key
    faults: Mapping[str, str] = field(default_factory=dict)  # why the others could not be set up
    eval_rows: str | None = None

    @property
    def parts(self) -> Mapping[str, Setup]:
        return self.variants

    def of(self, variant: str) -> BuiltInSetup:
        """A child study has a `sweep` section of its own."""
        own = self.variants[variant]
        return replace(own, spec=own.spec.with_settings({"sweep": self.spec.sweep}))

    def shares_worker(self, variant: str, other: str) -> bool:
        def loaded(own: BuiltInSetup) -> object:
            return own.data_path, own.spec.model, own.spec.train.method, own.spec.train.modules_to_save

        return loaded(self.variants[variant]) == loaded(self.variants[other])

    def reuses_worker(self, trial: TrialRecord) -> bool:
        return self.of(trial.variant).reuses_worker(trial)

    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        return self.of(trial.variant).request(trial, slot, measure_baseline)

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        return self.of(trial.variant).job(trial, folder)

    def fit(self, trial: TrialRecord, slot: Slot, others: Iterable[TrialRecord]) -> None:
        self.of(trial.variant).fit(trial, slot, (other for other in others if other.variant == trial.variant))

    def out_of_memory(self, trial: TrialRecord) -> Outcome:
        """Also for another driver's trial, whose variant may be unknown here."""
        return (
            self.of(trial.variant).out_of_memory(trial)
            if trial.variant in self.variants
            else super().out_of_memory(trial)
        )
