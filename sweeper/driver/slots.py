"""One seat on a slot's devices, the worker there, and the attempt that it serves."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from sweeper import launchers
from sweeper.driver import outcome
from sweeper.driver.attempt import Attempt
from sweeper.driver.kinds import Setup
from sweeper.launchers import devices, local
from sweeper.launchers.devices import Slot
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Request, Successor
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.trials import Stop
from sweeper.store.records import TrialRecord

STOP_GRACE_SECONDS = 30.0  # for a trial that cannot win to stop by itself
SIGNAL_SECONDS = 0.5  # how much later than a script the driver may hear of a shutdown
CHECK_SECONDS = 0.25  # between looks at a running trial's timeouts
REST_SECONDS = 20.0  # before a node that did not answer is tried again


class SlotManager:
    def __init__(self, setup: Setup, whole_slot: Slot, seat: int) -> None:
        self.setup = setup
        self.whole_slot = whole_slot
        self.seat = seat
        self.slot = whole_slot  # as its next worker gets it
        self.neighbours: list[SlotManager] = []  # of the slot's other seats
        self.attempt: Attempt | None = None
        self.is_claimed = False  # for an attempt that starts once the store has it
        self.worker: local.Worker | None = None
        self.waiting_at: AttemptFolder | None = None  # where a worker that stayed looks for its next trial
        self.last_variant: str | None = None  # that of the worker's last trial, once it has had one
        self.locks: list[int] | None = None
        self.is_locked_out = False  # whether `reserve` last found that another driver on this host has the devices
        self.kernel_kills = 0  # the kernel's count of kills for memory when the attempt started
        self.is_preempted = False  # whether the cluster has warned of that
        self.counts_time = False  # then the store hears of a silent trial's time too

        self.output_bytes = 0  # of the trial's events and its log together
        self.last_output = 0.0  # when that last changed
        self.last_check = 0.0
        self.last_tick = 0.0  # until when the trial's seconds are counted

        self.failed_start_log: Path | None = None  # the log of the last worker, if it never reached its nodes
        self.failed_starts = 0  # in a row
        self.rests_until = 0.0

    @property
    def is_free(self) -> bool:
        return self.attempt is None and not self.is_claimed

    def running_neighbours(self) -> list[Attempt]:
        attempts = [other.attempt for other in self.neighbours if other.attempt]
        return [attempt for attempt in attempts if attempt.trial.state == "running"]

    def neighbours_present(self) -> int:
        """Counts the other seats that hold memory, or are about to. A worker does while it waits or ends too."""
        return sum(not other.is_free or other.worker is not None for other in self.neighbours)

    def reserve(self, trials_per_device: int) -> bool:
        """Takes this seat, if a trial can start here now. Returns whether one can."""
        if self.attempt is not None or (self.worker is not None and self.waiting_at is None):
            return False
        if time.monotonic() < self.rests_until:
            return False
        if self.seat >= trials_per_device or self.neighbours_present() >= trials_per_device:
            return False
        if self.locks is None:
            self.locks = self.take_locks()
            self.is_locked_out = self.locks is None
        self.slot = self.part_of_slot(trials_per_device)
        return self.locks is not None

    def take_locks(self) -> list[int] | None:
        """Locks the whole slot, so that no other driver's trial ever shares it. Its seats hold one lock together."""
        for other in self.neighbours:
            if other.locks is not None:
                return [os.dup(descriptor) for descriptor in other.locks]
        return devices.lock(self.whole_slot)

    def part_of_slot(self, trials_per_device: int) -> Slot:
        whole = self.whole_slot
        if whole.seats == 1:
            return whole
        planned_trials = trials_per_device
        if self.setup.spec.resources.trials_per_device == "auto":  # it shares only what a trial at full speed leaves
            planned_trials = 1
        threads = max(1, whole.threads // trials_per_device)
        return dataclasses.replace(whole, seat=self.seat, threads=threads, planned_trials=planned_trials)

    def holds(self, variant: str) -> bool:
        """Tells whether a worker waits here that can run a trial of that variant."""
        if self.waiting_at is None or self.last_variant is None:
            return False
        return self.setup.shares_worker(self.last_variant, variant)

    def marker_for(self, attempt: AttemptFolder, variant: str) -> str:
        """Returns what will mark the attempt's processes: the folder of the first attempt that its worker served."""
        if self.worker and self.holds(variant):
            return str(self.worker.folder.path)
        return str(attempt.path)

    def must_unload(self, variant: str) -> bool:
        """Tells whether a worker waits here with another model, whose memory must be free before this variant loads."""
        return self.waiting_at is not None and not self.holds(variant)

    def start(self, attempt: Attempt, request: Request) -> None:
        """Writes the attempt's request, and hands it to the waiting worker or to a new one."""
        self.attempt = attempt
        self.is_claimed = False
        self.last_variant = attempt.trial.variant
        folder = attempt.folder
        self.last_tick = time.monotonic()
        self.last_output = self.last_tick
        self.kernel_kills = local.kernel_kills()
        folder.path.mkdir(parents=True, exist_ok=True)
        messages.write(folder.request, request)
        if self.waiting_at is not None:
            messages.write(self.waiting_at.successor, Successor(str(folder.path)))
            self.waiting_at = None
        else:
            job = self.setup.job(attempt.trial, folder)
            self.worker = launchers.active().Worker(job, self.slot, self.locks or [])

    def worker_is_gone(self) -> bool:
        """Tells whether the slot has no worker. One that has just ended is forgotten here."""
        if self.worker is not None and self.worker.is_gone():
            self.failed_start_log = None if self.worker.arrived() else self.worker.log
            self.is_preempted = self.worker.folder.notice.exists()
            self.worker = None
            self.waiting_at = None
        return self.worker is None

    def watch(self, is_gone: bool) -> None:
        """Ends the attempt if it is over. `is_gone` was seen before the last events were read, so none is missed."""
        attempt = self.attempt
        assert attempt is not None
        now = time.monotonic()
        self.count_time(attempt, now)
        if is_gone:
            self.on_worker_gone(attempt, now)
        elif attempt.trial.finished:
            self.conclude(attempt)
            self.keep_or_retire_worker(attempt)
        elif now - self.last_check > CHECK_SECONDS:
            self.last_check = now
            self.is_preempted = self.worker is not None and self.worker.folder.notice.exists()
            self.note_output(attempt, now)
            self.enforce_timeouts(attempt, now)

    def count_time(self, attempt: Attempt, now: float) -> None:
        """Adds the time since the last call. The trials that run on one GPU are charged equal parts of it."""
        span = attempt.trial.spans[-1]
        attempt.trial.seconds += now - self.last_tick
        self.last_tick = now
        counted_until = span.end
        span.end = time.time()
        neighbours = len(self.running_neighbours())
        span.shared_seconds += (span.end - counted_until) * neighbours / (1 + neighbours)
        present = self.neighbours_present()
        if self.counts_time or present > span.most_neighbours:
            attempt.changed = True
        span.most_neighbours = max(span.most_neighbours, present)

    def on_worker_gone(self, attempt: Attempt, now: float) -> None:
        if self.failed_start_log and not attempt.decision.pause:
            self.failed_starts += 1
            self.rests_until = now + REST_SECONDS
            outcome.set_aside(attempt, self.slot.label, self.failed_start_log)
        elif not self.may_have_been_signalled(attempt, now):
            self.conclude(attempt)
            self.retire()

    def may_have_been_signalled(self, attempt: Attempt, now: float) -> bool:
        """Tells whether to wait a moment before a script's clean exit is believed.

        A shutdown signals each process in turn, so a script may leave cleanly just before we hear of it.
        """
        if attempt.gone_at is None:
            attempt.gone_at = now
        is_midway = 0 < attempt.trial.progress < NEARLY_DONE
        if attempt.was_told_to_leave or not is_midway:
            return False
        return now - attempt.gone_at < SIGNAL_SECONDS and self.setup.clean_exit(attempt) is not None

    def conclude(self, attempt: Attempt) -> None:
        self.failed_starts = 0
        kernel_killed = not self.slot.nodes and local.kernel_kills() > self.kernel_kills
        outcome.conclude(self.setup, attempt, kernel_killed=kernel_killed)

    def keep_or_retire_worker(self, attempt: Attempt) -> None:
        trial = attempt.trial
        is_orderly = trial.parked or trial.state in ("complete", "pruned", "diverged")
        if self.setup.reuses_worker(trial) and is_orderly:
            self.waiting_at = attempt.folder
        else:
            self.retire()

    def note_output(self, attempt: Attempt, now: float) -> None:
        size = attempt.trial.events_read
        with contextlib.suppress(OSError):
            size += attempt.folder.trial.log().stat().st_size
        if size != self.output_bytes:
            self.output_bytes = size
            self.last_output = now

    def enforce_timeouts(self, attempt: Attempt, now: float) -> None:
        sweep = self.setup.spec.sweep
        trial = attempt.trial
        if sweep.trial_timeout and _counted_seconds(trial) > sweep.trial_timeout:
            attempt.end("stopped", f"ran past sweep.trial_timeout ({sweep.trial_timeout:g}s)")
            self.retire()
        elif sweep.stall_timeout and now - self.last_output > sweep.stall_timeout:
            sentence = f"stalled: no report or output for {sweep.stall_timeout:g}s (sweep.stall_timeout)"
            attempt.end("failed", f"{sentence}\n  Log: {attempt.folder.trial.log()}")
            self.retire()
        elif attempt.ordered_at is not None and now - attempt.ordered_at > STOP_GRACE_SECONDS:
            self.retire()

    def end(self, stop: Stop) -> None:
        """Ends the attempt between evaluations. One that is to complete is left to save its weights and leave."""
        assert self.attempt is not None
        self.attempt.end(stop.state, stop.reason)
        if not self.attempt.is_completing:
            self.retire()

    def pause(self, *, skip_checkpoint: bool) -> None:
        """Tells a running attempt to pause, and ends the worker unless it is worth waiting for its checkpoint."""
        attempt = self.attempt
        if attempt is not None and attempt.trial.state == "running":
            if not attempt.decision.pause:
                attempt.tell(pause=True)
                attempt.paused_at = time.monotonic()
            if self.setup.will_save(attempt) and not skip_checkpoint:
                return
        self.retire()

    def retire(self) -> None:
        """Begins to end the worker, without waiting for it."""
        self.waiting_at = None
        if self.worker is not None:
            self.worker.stop()

    def release(self) -> None:
        """Lets other drivers have the devices, if nothing of ours is on them."""
        if self.worker_is_gone() and self.attempt is None and self.locks is not None:
            devices.unlock(self.locks)
            self.locks = None


def _counted_seconds(trial: TrialRecord) -> float:
    """Returns the time of the work that a trial has kept. Of a shared GPU's time, only its share counts."""
    kept_seconds = trial.seconds - trial.lost_seconds
    if shared_seconds := sum(span.shared_seconds for span in trial.spans):
        kept_seconds *= 1 - shared_seconds / sum(span.end - span.start for span in trial.spans)
    return kept_seconds


def managers_for(setup: Setup) -> list[SlotManager]:
    """Returns a manager for each seat of each slot."""
    managers = []
    for slot in setup.slots:
        seats = [SlotManager(setup, slot, seat) for seat in range(slot.seats)]
        for manager in seats:
            manager.neighbours = [other for other in seats if other is not manager]
        managers += seats
    return managers
