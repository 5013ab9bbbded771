"""A driver's dealings with the store: its lease, its copy of the trials, and claiming the next one."""

import contextlib
import copy
import math
import time
from collections.abc import Collection, Iterator
from typing import Any

from sweeper import launchers
from sweeper.driver import disk, outcome, parking
from sweeper.driver.attempt import Attempt, rewind
from sweeper.driver.kinds import Setup
from sweeper.driver.slots import SlotManager
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Slot
from sweeper.protocol.spans import Span
from sweeper.search import scheduler
from sweeper.search.budget import SPENT, has_room
from sweeper.search.sampling import Proposal
from sweeper.search.trials import Context, Size, Warn
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store import leases
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyChange, StudyStore

MOST_FAILURES = 3  # in a row


def may_blame_its_variant(trial: TrialRecord) -> bool:
    """Tells whether a trial's failure counts against its variant. With no other to go on, it counts against the run."""
    return trial.variant != PLAIN_KEY and trial.state in ("failed", "oom")


class Claims:
    def __init__(self, store: StudyStore, setup: Setup, warn: Warn) -> None:
        self.store = store
        self.setup = setup
        self.me = leases.this_driver(launchers.this_job())
        self.me.store_file = str(store.database.file) if store.database.file else None
        self.trials: dict[int, TrialRecord] = {}
        self.open: set[int] = set()
        self.revision = -1
        self.last_contact = time.monotonic()
        self.in_touch_since = -math.inf
        self.alive: set[str] = set()
        self.study: StudyRecord
        with store.read() as reader:
            self.study = reader.study
            others = leases.living(reader.drivers(of_any_study=True), reader.now())
        self.may_start = True
        self.idle_at: Any = None  # the `situation` in which the search last had nothing for a free slot
        sizes = {
            key: Size(variant.hidden_size, variant.examples, self.study.variant(key).weight)
            for key, variant in setup.variants.items()
        }
        self.context = Context(setup.workdir, earlier=setup.earlier, driver=self.me.id, warn=warn, sizes=sizes)
        if store.database.file and (hosts := {driver.host for driver in others} - {self.me.host}):
            raise InputError(
                f"{store.database.shown} is in use on {min(hosts)}, and SQLite's locks are unsafe across hosts. "
                "Share a study through PostgreSQL (--storage postgresql://...). If that driver is dead, try again in "
                f"{leases.lease_seconds():g} s."
            )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[StudyChange]:
        """Its changes reach our copy of the trials at once, and are taken back if it fails."""
        before = dict(self.trials), set(self.open)
        try:
            with self.store.change() as change:
                self.study = change.study
                for trial in change.trials(changed_after=self.revision):
                    self.remember(trial)
                self.renew(change)
                self.context.faults = self.study.faults
                keys = [*(variant.key for variant in self.study.variants), *self.setup.untuned]
                self.context.untuned = {key: self.untuned(key) for key in keys}
                yield change
        except BaseException:
            (self.trials, self.open), self.idle_at = before, None
            raise
        self.revision, self.last_contact = change.revision, time.monotonic()
        self.may_start = has_room(self.study, list(self.trials.values()))

    @property
    def present_spec(self) -> Spec:
        """With the study's present space, budget and total of trials."""
        return self.study.spec.with_settings({"sweep.trials": self.study.target, "sweep.budget": self.study.budget})

    def search_context(self, trials: Collection[TrialRecord]) -> Context:
        """With whether a trial can be parked now."""
        spec, context = self.setup.spec, self.context
        context.parks = spec.kind.resumes and spec.sweep.pruner == "auto" and spec.sweep.keep_parked > 0
        if context.parks and (why := parking.why_not(spec, self.study.folder, trials)):
            context.parks = False
            context.warn(f"Trials are pruned instead of parked while {why}.")
        return context

    def remember(self, trial: TrialRecord) -> None:
        self.trials[trial.number] = trial
        (self.open.add if trial.is_open else self.open.discard)(trial.number)

    def renew(self, change: StudyChange) -> None:
        now, drivers = change.now(), change.drivers()
        self.me.stop_requested |= any(driver.stop_requested for driver in drivers if driver.id == self.me.id)
        if self.me.expires - now < leases.lease_seconds() * 0.9 or self.me.id not in {driver.id for driver in drivers}:
            self.me.expires = now + leases.lease_seconds()
            change.save_driver(self.me)
        if time.monotonic() - self.last_contact > leases.lease_seconds() / 2:
            self.in_touch_since = time.monotonic()
        # After an outage every lease has lapsed. The others get as long to come back as they normally would.
        fair = time.monotonic() - self.in_touch_since >= leases.lease_seconds()
        self.alive = {self.me.id} | {driver.id for driver in leases.living(drivers, now if fair else 0)}
        for driver in drivers:
            if driver.id not in self.alive:
                change.remove_driver(driver.id)

    def owns(self, attempt: Attempt) -> bool:
        stored = self.trials[attempt.trial.number]
        return stored.owner == self.me.id and stored.attempts == attempt.trial.attempts

    def save(self, change: StudyChange, attempt: Attempt) -> None:
        spec, baseline = self.setup.spec, attempt.baseline
        if baseline and change.study.variant(attempt.trial.variant).lacks_baseline(spec):
            change.save_baseline(baseline, spec.most_answers, attempt.trial.variant)
        if attempt.samples:
            change.save_samples(attempt.trial.number, attempt.samples)
        if self.trials[attempt.trial.number].state == "running":  # else it was stored, though we never heard so
            disk.keep_weights(change.study, attempt.trial)
            change.save(attempt.trial, attempt.unsaved)
            self.remember(copy.deepcopy(attempt.trial))
            if attempt.trial.variant not in change.study.faults and self.shows_a_fault(attempt.trial):
                change.study.faults[attempt.trial.variant] = str(attempt.trial.error)
                change.save_space()

    def shows_a_fault(self, trial: TrialRecord) -> bool:
        """Whether a trial that has just ended shows that its whole variant cannot run."""
        if not may_blame_its_variant(trial):
            return False
        ended = [other for other in self.trials.values() if other.variant == trial.variant and not other.is_open]
        ended.sort(key=lambda other: other.spans[-1].end if other.spans else 0.0)
        if [other.state for other in ended[-MOST_FAILURES:]] == ["failed"] * MOST_FAILURES:
            return True
        if any(other.history for other in self.trials.values() if other.variant == trial.variant):
            return False
        cannot_load = self.setup.spec.kind.knows_training and (trial.state == "oom" or not trial.started)
        return cannot_load or sum(bool(other.error) for other in ended) > 1

    def untuned(self, variant: str) -> Untuned:
        return self.setup.untuned.get(variant) or self.study.variant(variant).baseline

    def adopt_orphans(self, change: StudyChange, held: set[int]) -> list[Attempt]:
        """Settles the trials whose driver is gone: one that had finished keeps its result, the others pause."""
        adopted = []
        for number in sorted(self.open - held):
            trial = self.trials[number]
            if trial.state == "running" and (trial.owner == self.me.id or trial.owner not in self.alive):
                attempt = Attempt(self.setup.spec, change.study.folder, copy.deepcopy(trial))
                local.kill_marked(str(attempt.worker.path))
                attempt.listen(self.untuned(trial.variant), judge=lambda *_: None)
                outcome.conclude(self.setup, attempt, orphaned=True)
                if attempt.trial.state == "paused" and not attempt.is_completing:
                    # For ranks that still run, on a host whose driver only froze. If this transaction fails, the state
                    # keeps the next one from taking their obedient exit for a result. Earlier reports still count.
                    heard = attempt.trial.spans[-1].reports
                    attempt.tell(stop_at=heard, state="paused", reason=attempt.trial.reason, park=False)
                attempt.trial.owner = None
                self.save(change, attempt)
                adopted.append(attempt)
        return adopted

    def has_work(self) -> bool:
        waits = any(self.trials[number].state != "running" for number in self.open)
        return (waits or self.may_start) and self.idle_at != self.situation()

    def situation(self) -> Any:
        trials = [(number, self.trials[number].state, len(self.trials[number].history)) for number in sorted(self.open)]
        return (
            self.study.settings,
            self.study.trials,
            self.study.budget,
            len(self.trials),
            trials,
            len(self.study.faults),
        )

    def prune_surplus(self, change: StudyChange) -> list[TrialRecord]:
        """The parked trials beyond `keep_parked`, and all that are left when the study ends."""
        left = [self.trials[number] for number in sorted(self.open)]
        if left and self.idle_at == self.situation() and all(trial.state != "running" for trial in left):
            surplus = [(trial, "it was not promoted" if trial.parked else self.why_not_run(trial)) for trial in left]
        elif any(trial.parked for trial in left):
            crowded = scheduler.crowded_out(self.present_spec, list(self.trials.values()), self.context)
            surplus = [(self.trials[trial.number], "sweep.keep_parked keeps only better ones") for trial in crowded]
        else:
            return []
        pruned = []
        for stored, why in surplus:
            trial = copy.deepcopy(stored)
            parking.prune(self.setup.spec, trial, why, self.untuned(trial.variant))
            change.save(trial)
            self.remember(trial)
            pruned.append(trial)
        return pruned

    def why_not_run(self, trial: TrialRecord) -> str:
        return SPENT if self.context.can_run(trial.variant) else "its variant could not be loaded"

    def choose(self, change: StudyChange, manager: SlotManager) -> TrialRecord | Proposal | None:
        """A trial whose checkpoint turns out to be lost costs more than the search knew, so that is asked again."""
        self.context.loaded = [key for key in self.setup.variants if manager.holds(key)]
        while isinstance(chosen := scheduler.next_trial(self.present_spec, [*self.trials.values()], self.context), int):
            trial = copy.deepcopy(self.trials[chosen])
            if trial.checkpoint is None or self.can_load_checkpoint(trial, manager.slot):
                return trial
            trial.checkpoint, trial.parked, trial.parked_at = None, False, 0.0
            rewind(trial)
            change.save(trial)
            self.remember(trial)
        return chosen

    def can_load_checkpoint(self, trial: TrialRecord, slot: Slot) -> bool:
        checkpoint = trial.checkpoint
        assert checkpoint is not None
        path = self.study.folder.trial(trial.number).path / checkpoint.path
        was_emptied = checkpoint.size and not disk.size_of([path])
        return checkpoint.layout == self.layout_on(slot) and path.exists() and not was_emptied

    def layout_on(self, slot: Slot) -> str:
        resources = self.setup.spec.resources
        return resources.parallelism.checkpoint_layout(resources.offload, slot.size)

    def claim(self, change: StudyChange, manager: SlotManager) -> Attempt | None:
        chosen = self.choose(change, manager)
        if chosen is None:
            self.idle_at = self.situation()
            return None
        spec, slot = self.setup.spec, manager.slot
        if manager.must_unload(chosen.variant if isinstance(chosen, TrialRecord) else spec.variant_key(chosen.params)):
            manager.retire()  # the slot asks again once its worker is gone, and no other trial waits for that
            return None
        trial = (
            chosen if isinstance(chosen, TrialRecord) else change.add(chosen.params, optuna_attrs=chosen.optuna_attrs)
        )
        folder, layout = change.study.folder.trial(trial.number), self.layout_on(slot)
        trial.state, trial.reason, trial.owner, trial.attempts = "running", None, self.me.id, trial.attempts + 1
        trial.events_read, trial.started, trial.finished, trial.world_size = 0, None, None, slot.size
        trial.parked = False
        trial.worker = manager.marker_for(folder.attempt(trial.attempts), trial.variant)
        now = time.time()
        span = Span(host=self.me.host, devices=slot.label, count=slot.device_count, layout=layout, start=now, end=now)
        trial.spans.append(span)
        self.setup.fit(trial, slot, self.trials.values())
        change.save(trial)
        self.remember(copy.deepcopy(trial))
        attempt = Attempt(spec, change.study.folder, trial)
        attempt.untuned = self.untuned(trial.variant)
        return attempt

    def leave(self) -> None:
        with self.store.change() as change:
            change.remove_driver(self.me.id)
