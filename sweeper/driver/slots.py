"""One slot's devices, the worker on them, and the attempt that it serves."""

import contextlib
import dataclasses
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
from sweeper.protocol.messages import Successor
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.trials import Stop

STOP_GRACE_SECONDS = 30.0  # for a trial that cannot win to stop by itself
SIGNAL_SECONDS = 0.5
REST_SECONDS = 20.0  # before a node that did not answer is tried again


class SlotManager:
    def __init__(self, setup: Setup, slot: Slot) -> None:
        self.setup = setup
        self.slot = slot
        self.attempt: Attempt | None = None
        self.worker: local.Worker | None = None
        self.waiting_at: AttemptFolder | None = None  # where a worker that stayed looks for its next trial
        self.last_variant: str | None = None  # that of the worker's last trial, once it has had one
        self.locks: list[int] | None = None
        self.last_size = self.kernel_kills = 0
        self.last_sign = self.last_look = self.last_tick = 0.0
        self.no_show: Path | None = None  # the log of the last worker, if it never reached its nodes
        self.warned = False  # of pre-emption
        self.counts_time = False  # then the store hears of a silent trial's time too
        self.misses, self.rests_until = 0, 0.0

    def reserve(self) -> bool:
        """Whether a trial can start here now."""
        if self.attempt is not None or (self.worker is not None and self.waiting_at is None):
            return False
        if time.monotonic() < self.rests_until:
            return False
        if self.locks is None:
            self.locks = devices.lock(self.slot)
        return self.locks is not None

    def holds(self, variant: str) -> bool:
        """Whether the waiting worker can run a trial of it."""
        if self.waiting_at is None or self.last_variant is None:
            return False
        return self.setup.shares_worker(self.last_variant, variant)

    def marker_for(self, attempt: AttemptFolder, variant: str) -> str:
        return str((self.worker.folder if self.worker and self.holds(variant) else attempt).path)

    def must_unload(self, variant: str) -> bool:
        """Whether a worker waits here with another model, whose memory must be free before this variant loads."""
        return self.waiting_at is not None and not self.holds(variant)

    def start(self, attempt: Attempt, measure_baseline: bool) -> None:
        self.attempt = attempt
        self.last_variant = attempt.trial.variant
        folder = attempt.folder
        self.last_sign = self.last_tick = time.monotonic()
        self.kernel_kills = local.kernel_kills()
        folder.path.mkdir(parents=True, exist_ok=True)
        request = self.setup.request(attempt.trial, self.slot, measure_baseline)
        messages.write(folder.request, dataclasses.replace(request, untuned=dict(attempt.untuned or {})))
        if self.waiting_at is not None:
            messages.write(self.waiting_at.successor, Successor(str(folder.path)))
            self.waiting_at = None
        else:
            self.worker = launchers.active().Worker(self.setup.job(attempt.trial, folder), self.slot, self.locks or [])

    def worker_is_gone(self) -> bool:
        if self.worker is not None and self.worker.is_gone():
            self.no_show = None if self.worker.arrived() else self.worker.log
            self.warned = self.worker.folder.notice.exists()
            self.worker = self.waiting_at = None
        return self.worker is None

    def watch(self, gone: bool) -> None:
        """Ends the attempt if it is over. `gone` was seen before the last events were read, so none is missed."""
        attempt = self.attempt
        assert attempt is not None
        trial, now = attempt.trial, time.monotonic()
        trial.seconds, self.last_tick = trial.seconds + now - self.last_tick, now
        trial.spans[-1].end = time.time()
        attempt.changed |= self.counts_time
        if gone and self.no_show and not attempt.decision.pause:
            self.misses, self.rests_until = self.misses + 1, now + REST_SECONDS
            outcome.set_aside(attempt, self.slot.label, self.no_show)
        elif gone and self.may_have_been_signalled(attempt, now):
            return
        elif gone or trial.finished:
            self.misses = 0
            killed = not self.slot.nodes and local.kernel_kills() > self.kernel_kills
            outcome.conclude(self.setup, attempt, kernel_killed=killed)
            is_orderly = trial.parked or trial.state in ("complete", "pruned", "diverged")
            if not gone and self.setup.reuses_worker(trial) and is_orderly:
                self.waiting_at = attempt.folder
            else:
                self.retire()
        elif now - self.last_look > 0.25:
            self.last_look = now
            self.warned = self.worker is not None and self.worker.folder.notice.exists()
            self.enforce_limits(attempt, now)

    def may_have_been_signalled(self, attempt: Attempt, now: float) -> bool:
        """A shutdown signals each process in turn, so a script may leave cleanly just before we hear of it."""
        attempt.gone_at, decision = attempt.gone_at or now, attempt.decision
        is_told = attempt.has_heard_its_end if attempt.is_completing else decision.state is not None
        is_midway = not (is_told or decision.pause) and 0 < attempt.trial.progress < NEARLY_DONE
        return is_midway and now - attempt.gone_at < SIGNAL_SECONDS and self.setup.clean_exit(attempt) is not None

    def enforce_limits(self, attempt: Attempt, now: float) -> None:
        sweep, trial, log = self.setup.spec.sweep, attempt.trial, attempt.folder.trial.log()
        size = trial.events_read
        with contextlib.suppress(OSError):
            size += log.stat().st_size
        if size != self.last_size:
            self.last_size, self.last_sign = size, now
        if sweep.trial_timeout and trial.seconds - trial.lost_seconds > sweep.trial_timeout:
            attempt.end("stopped", f"ran past sweep.trial_timeout ({sweep.trial_timeout:g}s)")
            self.retire()
        elif sweep.stall_timeout and now - self.last_sign > sweep.stall_timeout:
            attempt.end(
                "failed",
                f"stalled: no report or output for {sweep.stall_timeout:g}s (sweep.stall_timeout)\n  Log: {log}",
            )
            self.retire()
        elif attempt.ordered_at is not None and now - attempt.ordered_at > STOP_GRACE_SECONDS:
            self.retire()

    def end(self, stop: Stop) -> None:
        """Between evaluations. A trial that is to complete is left to save its weights, and to end by itself."""
        assert self.attempt is not None
        self.attempt.end(stop.state, stop.reason)
        if not self.attempt.is_completing:
            self.retire()

    def pause(self, at_once: bool) -> None:
        attempt = self.attempt
        if attempt is not None and attempt.trial.state == "running":
            if not attempt.decision.pause:
                attempt.tell(pause=True)
                attempt.paused_at = time.monotonic()
            if self.setup.will_save(attempt) and not at_once:
                return
        self.retire()

    def retire(self) -> None:
        self.waiting_at = None
        if self.worker is not None:
            self.worker.stop()

    def release(self) -> None:
        """Lets other drivers have the devices, if nothing of ours is on them."""
        if self.worker_is_gone() and self.attempt is None and self.locks is not None:
            devices.unlock(self.locks)
            self.locks = None
