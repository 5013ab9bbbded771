"""A driver's dealings with the store: its lease, its copy of the trials, and claiming the next one."""

import contextlib
import copy
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sweeper import launchers
from sweeper.driver import disk, faults, outcome, parking
from sweeper.driver.attempt import Attempt, rewind
from sweeper.driver.kinds import Setup
from sweeper.driver.slots import SlotManager
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Slot
from sweeper.protocol.messages import State
from sweeper.protocol.spans import Span
from sweeper.search import scheduler
from sweeper.search.budget import SPENT, has_room
from sweeper.search.sampling import Proposal
from sweeper.search.trials import Context, Size, Warn
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.store import leases
from sweeper.store.records import DriverRecord, StudyRecord, TrialRecord
from sweeper.store.studies import StudyChange, StudyStore


@dataclass(frozen=True)
class Situation:
    """All that the search's choice of a next trial depends on. While it stays the same, asking again is in vain."""

    settings: dict[str, Any]
    trials_asked: int
    budget: float | str | None
    trial_count: int
    open_trials: list[tuple[int, State, int]]  # the number, the state and the count of evaluations of each
    fault_count: int


class Claims:
    def __init__(self, store: StudyStore, setup: Setup, warn: Warn) -> None:
        self.store = store
        self.setup = setup
        self.me = leases.this_driver(launchers.this_job())
        if store.database.file:
            self.me.store_file = str(store.database.file)
        self.trials: dict[int, TrialRecord] = {}  # by number, as they are stored
        self.open: set[int] = set()  # the numbers of those that have not ended
        self.revision = -1  # of the study, when those were last read
        self.last_contact = time.monotonic()
        self.in_touch_since = -math.inf  # the end of the last outage
        self.alive: set[str] = set()  # the ids of the study's drivers
        self.may_start = True  # whether the count and the budget have room for a new trial
        self.idle_at: Situation | None = None  # in which the search last had nothing for a free slot
        self.study: StudyRecord
        with store.read() as reader:
            self.study = reader.study
            others = leases.living(reader.drivers(of_any_study=True), reader.now())
        sizes = {
            key: Size(variant.hidden_size, variant.examples, self.study.weight_of(key, {}))
            for key, variant in setup.variants.items()
        }
        self.context = Context(setup.workdir, earlier=setup.earlier, driver=self.me.id, warn=warn, sizes=sizes)
        self.refuse_sqlite_across_hosts(others)

    def refuse_sqlite_across_hosts(self, others: list[DriverRecord]) -> None:
        database = self.store.database
        hosts = {driver.host for driver in others} - {self.me.host}
        if database.file and hosts:
            raise InputError(
                f"{database.shown} is in use on {min(hosts)}, and SQLite's locks are unsafe across hosts. "
                "Share a study through PostgreSQL (--storage postgresql://...). If that driver is dead, try again in "
                f"{leases.lease_seconds():g} s."
            )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[StudyChange]:
        """Yields a change of the study. It reaches our copy of the trials at once, and is taken back if it fails."""
        trials_before = dict(self.trials)
        open_before = set(self.open)
        try:
            with self.store.change() as change:
                self.refresh(change)
                yield change
        except BaseException:
            self.trials = trials_before
            self.open = open_before
            self.idle_at = None
            raise
        self.revision = change.revision
        self.last_contact = time.monotonic()
        self.may_start = has_room(self.study, list(self.trials.values()))

    def refresh(self, change: StudyChange) -> None:
        """Reads what has changed since the last transaction, and renews this driver's lease."""
        self.study = change.study
        for trial in change.trials(changed_after=self.revision):
            self.remember(trial)
        now = change.now()
        drivers = change.drivers()
        self.renew_lease(change, drivers, now)
        self.remove_dead_drivers(change, drivers, now)
        self.context.faults = self.study.faults
        keys = [*(variant.key for variant in self.study.variants), *self.setup.untuned]
        self.context.untuned = {key: self.untuned(key) for key in keys}

    @property
    def has_read_store(self) -> bool:
        return self.revision >= 0

    @property
    def present_spec(self) -> Spec:
        """Returns the spec with the study's present space, budget and total of trials."""
        return self.study.spec.with_settings({"sweep.trials": self.study.target, "sweep.budget": self.study.budget})

    def search_context(self, trials: Collection[TrialRecord]) -> Context:
        """Returns the search's context, once that says whether a trial can be parked now."""
        spec = self.setup.spec
        context = self.context
        context.parks = spec.kind.resumes and spec.sweep.pruner == "auto" and spec.sweep.keep_parked > 0
        if context.parks and (why := parking.why_not(self.study.folder, trials)):
            context.parks = False
            context.warn(f"Trials are pruned instead of parked while {why}.")
        return context

    def remember(self, trial: TrialRecord) -> None:
        self.trials[trial.number] = trial
        if trial.is_open:
            self.open.add(trial.number)
        else:
            self.open.discard(trial.number)

    def renew_lease(self, change: StudyChange, drivers: list[DriverRecord], now: float) -> None:
        stored = next((driver for driver in drivers if driver.id == self.me.id), None)
        if stored is not None and stored.stop_requested:
            self.me.stop_requested = True
        if stored is None or self.me.expires - now < leases.lease_seconds() * 0.9:
            self.me.expires = now + leases.lease_seconds()
            change.save_driver(self.me)

    def remove_dead_drivers(self, change: StudyChange, drivers: list[DriverRecord], now: float) -> None:
        if time.monotonic() - self.last_contact > leases.lease_seconds() / 2:
            self.in_touch_since = time.monotonic()
        # After an outage every lease has lapsed. The others get as long to come back as they normally would.
        others_had_time = time.monotonic() - self.in_touch_since >= leases.lease_seconds()
        living = leases.living(drivers, now if others_had_time else 0)
        self.alive = {self.me.id} | {driver.id for driver in living}
        for driver in drivers:
            if driver.id not in self.alive:
                change.remove_driver(driver.id)

    def owns(self, attempt: Attempt) -> bool:
        """Tells whether the store still has this as its trial's latest attempt, and as this driver's."""
        stored = self.trials[attempt.trial.number]
        return stored.owner == self.me.id and stored.attempts == attempt.trial.attempts

    def save(self, change: StudyChange, attempt: Attempt) -> None:
        """Stores all that was heard of an attempt. A complete trial's weights are put in their place first."""
        spec = self.setup.spec
        trial = attempt.trial
        if attempt.baseline and change.study.variant(trial.variant).lacks_baseline(spec):
            change.save_baseline(attempt.baseline, spec.most_answers, trial.variant)
        if attempt.samples:
            change.save_samples(trial.number, attempt.samples)
        if self.trials[trial.number].state != "running":
            return  # its end was stored, though we never heard so
        disk.keep_weights(change.study, trial)
        change.save(trial, attempt.unsaved)
        self.remember(copy.deepcopy(trial))
        if trial.variant not in change.study.faults and faults.shows_a_broken_variant(
            spec, trial, self.trials.values()
        ):
            change.study.faults[trial.variant] = str(trial.error)
            change.save_space()

    def untuned(self, variant: str) -> Untuned:
        return self.setup.untuned.get(variant) or self.study.variant(variant).baseline

    def adopt_orphans(self, change: StudyChange, held: set[int]) -> list[Attempt]:
        """Settles the trials whose driver is gone: one that had finished keeps its result, the others pause."""
        adopted = []
        for number in sorted(self.open - held):
            trial = self.trials[number]
            if trial.state == "running" and (trial.owner == self.me.id or trial.owner not in self.alive):
                adopted.append(self.adopt(change, trial))
        return adopted

    def adopt(self, change: StudyChange, orphan: TrialRecord) -> Attempt:
        """Kills what is left of a trial's last attempt, reads the rest of its events, and stores how it ended."""
        trial = copy.deepcopy(orphan)
        attempt = Attempt(self.setup.spec, change.study.folder, trial)
        local.kill_marked(str(attempt.worker.path))
        attempt.listen(self.untuned(trial.variant), judge=lambda *_: None)
        outcome.conclude(self.setup, attempt, orphaned=True)
        if trial.state == "paused" and not attempt.is_completing:
            # For ranks that still run, on a host whose driver only froze. If this transaction fails, the state
            # keeps the next one from taking their obedient exit for a result. Earlier reports still count.
            attempt.tell(stop_at=trial.spans[-1].reports, state="paused", reason=trial.reason, park=False)
        trial.owner = None
        self.save(change, attempt)
        return attempt

    def open_trials(self) -> list[TrialRecord]:
        return [self.trials[number] for number in sorted(self.open)]

    def has_work(self) -> bool:
        """Tells whether it is worth asking the search for a trial."""
        waits = any(self.trials[number].state != "running" for number in self.open)
        return (waits or self.may_start) and self.idle_at != self.situation()

    def situation(self) -> Situation:
        return Situation(
            settings=self.study.settings,
            trials_asked=self.study.trials,
            budget=self.study.budget,
            trial_count=len(self.trials),
            open_trials=[(trial.number, trial.state, len(trial.history)) for trial in self.open_trials()],
            fault_count=len(self.study.faults),
        )

    def prune_surplus(self, change: StudyChange) -> list[TrialRecord]:
        """Prunes the trials that will not go on, and returns them."""
        pruned = []
        for stored, why in self.surplus():
            trial = copy.deepcopy(stored)
            parking.prune(self.setup.spec, trial, why, self.untuned(trial.variant))
            change.save(trial)
            self.remember(trial)
            pruned.append(trial)
        return pruned

    def surplus(self) -> list[tuple[TrialRecord, str]]:
        """Returns the parked trials beyond `keep_parked`, or all that are left when the study ends, each with why."""
        left = self.open_trials()
        if left and self.idle_at == self.situation() and all(trial.state != "running" for trial in left):
            return [(trial, self.why_not_run(trial)) for trial in left]
        if any(trial.parked for trial in left):
            crowded = scheduler.crowded_out(self.present_spec, list(self.trials.values()), self.context)
            return [(self.trials[trial.number], "sweep.keep_parked keeps only better ones") for trial in crowded]
        return []

    def why_not_run(self, trial: TrialRecord) -> str:
        if trial.parked:
            return "it was not promoted"
        if not self.context.can_run(trial.variant):
            return "its variant could not be loaded"
        return SPENT

    def choose(self, change: StudyChange, manager: SlotManager) -> TrialRecord | Proposal | None:
        """Asks the search what a slot should run: a known trial, a new one, or nothing.

        A trial whose checkpoint turns out to be lost costs more than the search knew, so that is asked again.
        """
        self.context.loaded = [key for key in self.setup.variants if manager.holds(key)]
        while True:
            chosen = scheduler.next_trial(self.present_spec, list(self.trials.values()), self.context)
            if not isinstance(chosen, int):
                return chosen
            trial = copy.deepcopy(self.trials[chosen])
            if trial.checkpoint is None or self.can_load_checkpoint(trial, manager.slot):
                return trial
            self.start_over(change, trial)

    def start_over(self, change: StudyChange, trial: TrialRecord) -> None:
        trial.checkpoint = None
        trial.parked = False
        trial.parked_at = 0.0
        rewind(trial)
        change.save(trial)
        self.remember(trial)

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
        """Stores the next trial for a slot as running and as this driver's, and returns its attempt."""
        chosen = self.choose(change, manager)
        if chosen is None:
            self.idle_at = self.situation()
            return None
        spec = self.setup.spec
        variant = spec.variant_key(chosen.params) if isinstance(chosen, Proposal) else chosen.variant
        if manager.must_unload(variant):
            manager.retire()  # the slot asks again once its worker is gone, and no other trial waits for that
            return None
        if isinstance(chosen, Proposal):
            trial = change.add(chosen.params, optuna_attrs=chosen.optuna_attrs)
        else:
            trial = chosen
        self.begin_attempt(trial, manager)
        change.save(trial)
        self.remember(copy.deepcopy(trial))
        attempt = Attempt(spec, change.study.folder, trial)
        attempt.untuned = self.untuned(trial.variant)
        return attempt

    def begin_attempt(self, trial: TrialRecord, manager: SlotManager) -> None:
        """Makes the trial's record that of a new attempt on that slot."""
        slot = manager.slot
        trial.state = "running"
        trial.reason = None
        trial.parked = False
        trial.owner = self.me.id
        trial.attempts += 1
        trial.events_read = 0
        trial.started = None
        trial.finished = None
        trial.world_size = slot.size
        folder = self.study.folder.trial(trial.number).attempt(trial.attempts)
        trial.worker = manager.marker_for(folder, trial.variant)
        layout = self.layout_on(slot)
        now = time.time()
        span = Span(host=self.me.host, devices=slot.label, count=slot.device_count, layout=layout, start=now, end=now)
        span.seat = slot.seat or 0
        span.most_neighbours = manager.neighbours_present()
        trial.spans.append(span)
        self.setup.fit(trial, slot, self.trials.values())

    def leave(self) -> None:
        """Gives up this driver's lease."""
        with self.store.change() as change:
            change.remove_driver(self.me.id)
