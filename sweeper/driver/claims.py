"""A driver's dealings with the store: its lease, its copy of the trials, and claiming the next one."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator

from sweeper import launchers
from sweeper.driver import disk, outcome
from sweeper.driver.attempt import Attempt, rewind
from sweeper.driver.kinds import Setup
from sweeper.driver.slots import SlotManager
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.search import scheduler
from sweeper.search.trials import Warn
from sweeper.spec.settings import Spec
from sweeper.store import leases
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyChange, StudyStore


class Claims:
    def __init__(self, store: StudyStore, setup: Setup) -> None:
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
        self.target = self.study.target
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
                self.study, self.target = change.study, change.study.target
                for trial in change.trials(changed_after=self.revision):
                    self.remember(trial)
                self.renew(change)
                yield change
        except BaseException:
            self.trials, self.open = before
            raise
        self.revision, self.last_contact = change.revision, time.monotonic()

    @property
    def present_spec(self) -> Spec:
        """With the study's present space and total of trials."""
        return self.study.spec.with_settings(
            {"sweep.trials": self.target, "sweep.timeout": self.setup.spec.sweep.timeout}
        )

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
        if attempt.baseline and change.study.baseline is None:
            change.save_baseline(attempt.baseline)
        if self.trials[attempt.trial.number].state == "running":  # else it was stored, though we never heard so
            disk.keep_weights(change.study.folder, attempt.trial)
            change.save(attempt.trial, attempt.unsaved)
            self.remember(copy.deepcopy(attempt.trial))

    def adopt_orphans(self, change: StudyChange, held: set[int]) -> list[TrialRecord]:
        """Settles the trials whose driver is gone: one that had finished keeps its result, the others pause."""
        adopted = []
        for number in sorted(self.open - held):
            trial = self.trials[number]
            if trial.state == "running" and (trial.owner == self.me.id or trial.owner not in self.alive):
                attempt = Attempt(self.setup.spec, change.study.folder, copy.deepcopy(trial))
                local.kill_marked(str(attempt.worker.path))
                attempt.listen((change.study.baseline or {}).get("eval_loss"), judge=lambda *_: None)
                outcome.conclude(self.setup, attempt, orphaned=True)
                if attempt.trial.state == "paused":
                    # For ranks that still run, on a host whose driver only froze. If this transaction fails, the state
                    # keeps the next one from taking their obedient exit for a result.
                    attempt.tell(stop_at=0, state="paused", reason=attempt.trial.reason)
                attempt.trial.owner = None
                self.save(change, attempt)
                adopted.append(attempt.trial)
        return adopted

    def has_work(self) -> bool:
        return len(self.trials) < self.target or any(self.trials[number].state != "running" for number in self.open)

    def claim(self, change: StudyChange, manager: SlotManager, warn: Warn) -> Attempt | None:
        chosen = scheduler.next_trial(self.present_spec, list(self.trials.values()), self.setup.hidden_size, warn)
        if chosen is None:
            return None
        trial = change.add(chosen) if isinstance(chosen, dict) else copy.deepcopy(self.trials[chosen])
        spec, folder, slot = self.setup.spec, change.study.folder.trial(trial.number), manager.slot
        layout = spec.resources.parallelism.checkpoint_layout(spec.resources.offload, slot.size)
        if trial.checkpoint and not (
            trial.checkpoint["layout"] == layout and (folder.path / trial.checkpoint["path"]).exists()
        ):
            trial.checkpoint = None
            rewind(trial)
        trial.state, trial.reason, trial.owner, trial.attempts = "running", None, self.me.id, trial.attempts + 1
        trial.events_read, trial.started, trial.finished, trial.world_size = 0, None, None, slot.size
        trial.worker = manager.marker_for(folder.attempt(trial.attempts))
        now = time.time()
        trial.spans.append(
            {"host": self.me.host, "devices": slot.label, "layout": layout, "start": now, "end": now, "reports": 0}
        )
        self.setup.fit(trial, slot, self.trials.values())
        change.save(trial)
        self.remember(copy.deepcopy(trial))
        return Attempt(spec, change.study.folder, trial)

    def leave(self) -> None:
        with self.store.change() as change:
            change.remove_driver(self.me.id)
