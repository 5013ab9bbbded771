"""The driver's loop, which keeps every slot busy until the study is done, or something says to pause.

It asks the search for a trial, launches it, listens to its events, decides at each evaluation whether it goes on, and
tells the store. It waits for no trial, so one pass of the loop does a little of each for all slots.
"""

import contextlib
import errno
import signal
import time

from sweeper import launchers
from sweeper.driver import crash, disk, outcome, signals
from sweeper.driver.attempt import Attempt
from sweeper.driver.claims import Claims
from sweeper.driver.endings import ON_REQUEST, Cause, Ending, Halt, HaltCause
from sweeper.driver.faults import MOST_FAILURES, Streaks, may_blame_its_variant
from sweeper.driver.kinds import Setup
from sweeper.driver.requests import Requests
from sweeper.driver.sharing import Sharing
from sweeper.driver.slots import SlotManager, managers_for
from sweeper.errors import StoreUnavailable
from sweeper.search import scheduler
from sweeper.search.trials import Stop
from sweeper.store.database import StoreFull
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyChange, StudyStore
from sweeper.tracking.terminal import Screen
from sweeper.wording import often_cut_text, params_text

TICK_SECONDS = 0.01
QUIET_TICK_SECONDS = 0.05  # each waking stalls a trial that uses every core
QUIET_AFTER_SECONDS = 0.3  # without news
TIME_CHECK_SECONDS = 0.2
STORE_EVERY_SECONDS = 1.0
STORE_RETRY_SECONDS = 0.25
OUTAGE_SECONDS = 5.0  # a store that has failed for so long is down
WORKERS_END_SECONDS = 30.0  # how long a run that is over waits for its workers to end

_STARTED_OVER = (
    "The script is resumable, but a trial started over. It must load what it saved in sweeper.checkpoint_dir(). "
    "For a Trainer: trainer.train(resume_from_checkpoint=sweeper.last_checkpoint())"
)


class Driver:
    def __init__(self, store: StudyStore, setup: Setup, screen: Screen) -> None:
        self.setup = setup
        self.spec = setup.spec
        self.screen = screen
        self.claims = Claims(store, setup, self.say_once)
        self.managers = managers_for(setup)
        self.sharing = Sharing(setup, self.managers)
        self.requests = Requests(setup)
        self.streaks = Streaks(setup.spec)
        self.halt: Halt | None = None
        self.at_once = False  # whether the run ends without waiting for anything, checkpoints included
        self.said: set[str] = set()
        self.began = time.monotonic()
        self.last_news = self.began
        self.next_store = 0.0
        self.next_time_check = 0.0
        self.store_down_since: float | None = None
        store.database.patience = 1.0  # trials must be heard while the database is locked

    def run(self) -> Halt | None:
        """Runs the study to its end, or returns why it halted before that."""
        with signals.caught() as received:
            try:
                while not self.finished():
                    self.pause_if_needed(received)
                    self.step()
                    self.screen.show(self.claims.study, self.all_trials, self.sharing.trials_at_once)
                    self.sleep()
            finally:
                self.clean_up()
        return self.halt

    def step(self) -> None:
        self.listen()  # which calls `decide` at each evaluation
        self.decide_on_device_time()
        self.sharing.decide(self.claims.open)
        if time.monotonic() >= self.next_store:
            for manager, attempt in self.tell_and_ask():
                self.launch(manager, attempt)
            self.schedule_store()

    def finished(self) -> bool:
        if self.halt is None:
            return self.claims.has_read_store and not self.claims.open and not self.claims.has_work()
        if self.store_is_down():  # then results wait in their folders for the next run
            return all(attempt.trial.state != "running" for attempt in self.attempts())
        return not self.attempts()

    def attempts(self) -> list[Attempt]:
        return [manager.attempt for manager in self.managers if manager.attempt]

    def all_trials(self) -> list[TrialRecord]:
        """Returns the stored trials, with all that this driver has heard of its own since."""
        ours = {attempt.trial.number: attempt.trial for attempt in self.attempts()}
        return list((self.claims.trials | ours).values())

    # Ask

    def tell_and_ask(self) -> list[tuple[SlotManager, Attempt]]:
        """Saves what was heard and claims what comes next, in one transaction. Nothing is acted on until it holds."""
        try:
            with self.claims.transaction() as change:
                lost = self.tell(change)
                held = {attempt.trial.number for attempt in self.attempts()}
                adopted = self.claims.adopt_orphans(change, held)
                claimed = self.ask(change)
                pruned = self.claims.prune_surplus(change)
        except StoreUnavailable as error:
            self.store_failed(error)
            for manager in self.managers:
                manager.is_claimed = False
            return []
        self.store_worked()
        self.settle(lost, adopted, pruned)
        return claimed

    def ask(self, change: StudyChange) -> list[tuple[SlotManager, Attempt]]:
        """Claims a trial for each free slot. With nothing to start, it lets the free slots' devices go."""
        claimed = []
        for manager in self.sharing.emptiest_first():
            if not self.wants_trials():
                break
            if manager.reserve(self.sharing.trials_per_device) and (attempt := self.claims.claim(change, manager)):
                manager.is_claimed = True
                claimed.append((manager, attempt))
            elif manager.is_locked_out:
                self.say_once(f"Waiting for {manager.slot.label}, which another sweeper is using.")
        wants_trials = self.wants_trials()
        for manager in self.managers:
            if manager.is_free and not (wants_trials and manager.seat < self.sharing.trials_per_device):
                manager.retire()
                manager.release()
        return claimed

    def wants_trials(self) -> bool:
        return self.halt is None and not self.claims.me.stop_requested and self.claims.has_work()

    # Launch

    def launch(self, manager: SlotManager, attempt: Attempt) -> None:
        trial = attempt.trial
        request = self.requests.for_attempt(
            attempt,
            manager.slot,
            study=self.claims.study,
            trials=self.all_trials(),
            running=self.attempts(),
            trials_at_once=self.sharing.trials_at_once,
        )
        how = f"goes on from {trial.progress:.0%}" if trial.attempts > 1 else "started"
        line = f"Trial {trial.number} {how} on {manager.slot.label}: {params_text(trial.params)}"
        self.screen.say(line.removesuffix(": "), routine=True)
        try:
            manager.start(attempt, request)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.pause_for_full_disk()

    # Listen

    def listen(self) -> None:
        for manager in self.managers:
            is_gone = manager.worker_is_gone()
            attempt = manager.attempt
            if attempt is None:
                limit = self.sharing.trials_per_device
                if manager.seat < limit and self.wants_trials() and manager.reserve(limit):
                    self.hurry()
            elif attempt.trial.state == "running":
                self.listen_to(manager, attempt, is_gone)

    def listen_to(self, manager: SlotManager, attempt: Attempt, is_gone: bool) -> None:
        trial = attempt.trial
        known = len(trial.history)
        attempt.listen(self.claims.untuned(trial.variant), self.decide)
        self.screen.evaluated(self.spec, trial, known)
        if not known and trial.history:
            self.warn_of_missing_metric(trial)
        if attempt.started_over:
            self.say_once(_STARTED_OVER)
        if attempt.is_often_cut:
            self.say_once(often_cut_text("Over a tenth of a trial's", self.spec.sweep.generation.max_new_tokens))
        if attempt.compile_refusal:
            self.say_once(f"Training goes on without compiled layers: {attempt.compile_refusal}")
        manager.watch(is_gone)
        self.sharing.observe(manager, attempt)
        may_free_budget = len(trial.history) > known and self.claims.idle_at is not None
        if trial.state != "running" or may_free_budget:
            self.hurry()

    def warn_of_missing_metric(self, trial: TrialRecord) -> None:
        """Checks a trial's first report: a misspelt name would otherwise show only once whole trials have failed."""
        metric = self.spec.sweep.metric
        names = list(trial.history[0].scores)
        if metric in names or any(metric in point.scores for other in self.all_trials() for point in other.history):
            return
        self.say_once(
            f"The script reports {', '.join(names) or 'nothing'}, but so far not sweep.metric, which is {metric}. "
            "If it never will, press Ctrl-C, correct sweep.metric, and run again."
        )

    # Decide

    def decide(self, trial: TrialRecord, untuned_loss: float | None) -> Stop | None:
        """Asks the search whether a trial stops at its latest evaluation."""
        trials = self.all_trials()
        others = [other for other in trials if other is not trial]
        context = self.claims.search_context(trials)
        return scheduler.decide(self.claims.present_spec, trial, others, context, untuned_loss)

    def decide_on_device_time(self) -> None:
        """Ends the trials that a budget of device time no longer pays for. It can run out between evaluations."""
        counts_time = isinstance(self.claims.study.budget, str)
        for manager in self.managers:
            manager.counts_time = counts_time
        if not counts_time or time.monotonic() <= self.next_time_check:
            return
        self.next_time_check = time.monotonic() + TIME_CHECK_SECONDS
        for trial, stop in scheduler.out_of_time(self.claims.present_spec, self.all_trials(), self.claims.context):
            for manager in self.managers:
                if manager.attempt and manager.attempt.trial is trial:
                    manager.end(stop)

    # Tell

    def tell(self, change: StudyChange) -> list[Attempt]:
        """Saves what was heard of this driver's attempts. Returns those that another driver has taken over."""
        lost = [attempt for attempt in self.attempts() if not self.claims.owns(attempt)]
        for attempt in self.attempts():
            if attempt not in lost:
                attempt.trial.stop_requested = self.claims.trials[attempt.trial.number].stop_requested
                if attempt.changed:
                    self.claims.save(change, attempt)
        return lost

    def settle(self, lost: list[Attempt], adopted: list[Attempt], pruned: list[TrialRecord]) -> None:
        """Acts on what the store now holds: frees the slots of the attempts that are over, and tells of them."""
        ended = [(attempt.trial, attempt.ending) for attempt in adopted]
        ended += [(trial, None) for trial in pruned]
        ended += self.free_slots(lost)
        for trial, ending in ended:
            self.announce(trial, ending)
        self.free_disk([trial for trial, _ in ended])

    def free_slots(self, lost: list[Attempt]) -> list[tuple[TrialRecord, Ending]]:
        """Takes the attempts that were lost or have ended off their slots. Returns how the latter ended."""
        ended = []
        for manager in self.managers:
            attempt = manager.attempt
            if attempt is None:
                continue
            attempt.mark_saved()
            trial = attempt.trial
            if attempt in lost:
                self.screen.say(f"Trial {trial.number} was taken over while this driver was out of touch; letting go.")
                manager.attempt = None
                manager.retire()
            elif attempt.ending is not None:
                manager.attempt = None
                ended.append((trial, attempt.ending))
                self.pause_if_hopeless(trial, attempt.ending)
            elif trial.stop_requested:
                attempt.end("stopped", ON_REQUEST)
                manager.retire()
        return ended

    def announce(self, trial: TrialRecord, ending: Ending | None) -> None:
        """Tells how a trial ended, on the screen and in its log."""
        line = outcome.ending_line(self.spec, trial, ending)
        self.screen.say(line, routine=trial.parked)
        path = self.claims.study.folder.trial(trial.number).log()
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as log:
            log.write(f"sweeper: {line}\n")

    def free_disk(self, ended: list[TrialRecord]) -> None:
        study = self.claims.study
        disk.remove(disk.leftovers(study.folder, ended))
        if any(trial.state == "complete" for trial in ended):
            disk.remove(disk.surplus_weights(study, self.claims.trials.values()))

    def say_once(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            self.screen.say(line)

    # Pausing

    def pause(self, halt: Halt) -> None:
        """Begins to end the run. The first halt holds, unless the run could have gone on by itself after it."""
        if self.halt is not None and not halt.overrides(self.halt):
            return
        self.halt = halt
        saving = (attempt for attempt in self.attempts() if self.spec.resumable or self.setup.will_save(attempt))
        if any(attempt.trial.state == "running" for attempt in saving):
            self.screen.say("Pausing: running trials are saving checkpoints. Ctrl-C stops them now.")

    def pause_if_needed(self, received: list[int]) -> None:
        """Looks for a reason to pause that lies outside the trials. Once there is any, it has every slot pause."""
        while received:
            self.pause_for_signal(received.pop(0))
        timeout = self.spec.sweep.timeout
        if timeout and time.monotonic() - self.began > timeout:
            self.pause(Halt(HaltCause.TIMEOUT, f"Paused: sweep.timeout ({timeout:g}s) is up."))
        self.pause_for_cluster()
        if self.claims.me.stop_requested:
            self.pause(Halt(HaltCause.STOP_REQUESTED, "Paused by sweeper stop."))
        if self.halt is not None:
            for manager in self.managers:
                manager.pause(skip_checkpoint=self.at_once)

    def pause_for_signal(self, number: int) -> None:
        if self.halt is not None and number == signal.SIGINT:
            self.at_once = True
        self.pause(Halt(HaltCause.SIGNAL, f"Paused by {signal.Signals(number).name}.", signal_number=number))

    def pause_for_cluster(self) -> None:
        """Pauses if the cluster is about to take its nodes away, or starts no worker on any of them."""
        if any(manager.is_preempted for manager in self.managers):
            sentence = f"Paused: {launchers.active().NAME} is pre-empting this job."
            self.pause(Halt(HaltCause.SIGNAL, sentence, signal_number=signal.SIGUSR1))
        if all(manager.failed_starts >= MOST_FAILURES for manager in self.managers if manager.seat == 0):
            self.pause(Halt(HaltCause.NO_WORKERS, f"Halted: {launchers.active().NAME} starts no worker on any node."))

    def pause_if_hopeless(self, trial: TrialRecord, ending: Ending) -> None:
        """Halts the run if the way in which an attempt ended shows that others would fare no better."""
        if halt := self.streaks.count_progress(trial, has_budget=self.claims.study.budget is not None):
            self.pause(halt)
        if ending.cause is Cause.DISK_FULL:
            self.pause_for_full_disk()
        elif ending.cause is Cause.SCORER_FAILED:
            advice = "No training is lost. Fix the scorer, or raise its timeout."
            self.pause(Halt(HaltCause.SCORER_FAILED, f"{ending.account}\n{advice}"))
        elif ending.cause is Cause.SCORER_CHANGED:
            self.pause(Halt(HaltCause.SCORER_CHANGED, str(ending.account)))
        elif trial.error and trial.variant in self.claims.study.faults:
            self.variant_failed(trial)
        elif may_blame_its_variant(trial):
            return  # `Claims` sets such a variant aside
        elif halt := self.streaks.count_failure(trial):
            self.pause(halt)

    def variant_failed(self, trial: TrialRecord) -> None:
        if self.claims.study.sound_variants:
            label = self.spec.variant(trial.variant).label
            self.say_once(f"The variant {label} gets no more trials in this run, and the others go on.")
        else:
            self.pause(Halt(HaltCause.TRIALS_FAIL, f"Halted: no variant can run. Trial {trial.number}: {trial.error}"))

    def pause_for_full_disk(self) -> None:
        self.at_once = True  # there is no room for checkpoints
        where = self.claims.study.folder.path
        sentence = f"Paused: the disk that holds {where} is full. Nothing is lost; free some space."
        self.pause(Halt(HaltCause.DISK_FULL, sentence))

    def clean_up(self) -> None:
        """Ends the workers, and only then gives up the devices and the lease."""
        for manager in self.managers:
            manager.attempt = None
            manager.retire()
        deadline = time.monotonic() + WORKERS_END_SECONDS
        while self.live_workers() and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        for manager in self.managers:
            manager.release()
        self.claims.store.database.patience = 1.0 if self.store_is_down() else 60.0
        with contextlib.suppress(StoreUnavailable):
            self.claims.leave()

    def live_workers(self) -> int:
        """Counts the workers that have not ended. Each is asked, since that is what clears up after one that has."""
        return sum(not manager.worker_is_gone() for manager in self.managers)

    # The pace of the loop, and outages of the store

    def sleep(self) -> None:
        has_news = time.monotonic() - self.last_news < QUIET_AFTER_SECONDS
        time.sleep(TICK_SECONDS if has_news else QUIET_TICK_SECONDS)

    def hurry(self) -> None:
        """Makes the loop wake more often for a moment, and go to the store at once unless that is failing."""
        self.last_news = time.monotonic()
        if self.store_down_since is None:
            self.next_store = 0.0

    def schedule_store(self) -> None:
        wait = STORE_EVERY_SECONDS if self.store_down_since is None else STORE_RETRY_SECONDS
        self.next_store = time.monotonic() + wait

    def store_is_down(self) -> bool:
        return self.store_down_since is not None and time.monotonic() - self.store_down_since > OUTAGE_SECONDS

    def store_failed(self, error: StoreUnavailable) -> None:
        file = self.claims.store.database.file
        if file and (isinstance(error, StoreFull) or crash.disk_is_full(file.parent)):
            self.pause_for_full_disk()
        if self.store_down_since is None:
            self.store_down_since = time.monotonic()
        if self.store_is_down():
            self.say_once(f"{error}\n  Training goes on. Results wait on disk until the database is back.")

    def store_worked(self) -> None:
        if self.store_is_down():
            self.screen.say("The database is back.")
            self.said.clear()
        self.store_down_since = None
