"""Keeps every slot busy until the study is done, or something says to pause."""

import contextlib
import errno
import signal
import time

from sweeper import launchers
from sweeper.driver import crash, disk, outcome, signals
from sweeper.driver.attempt import Attempt
from sweeper.driver.claims import MOST_FAILURES, Claims, may_blame_its_variant
from sweeper.driver.endings import ON_REQUEST, Cause, Ending, Halt, HaltCause
from sweeper.driver.kinds import Setup
from sweeper.driver.slots import SlotManager
from sweeper.errors import StoreUnavailable
from sweeper.search import scheduler
from sweeper.search.trials import Stop
from sweeper.store.database import StoreFull
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyChange, StudyStore
from sweeper.tracking.terminal import Screen
from sweeper.wording import often_cut_text, params_text

TICK_SECONDS, QUIET_TICK_SECONDS = 0.01, 0.05  # each waking stalls a trial that uses every core
STORE_EVERY_SECONDS = 1.0
MOST_WITHOUT_PROGRESS = 20  # such trials cost nothing, so a budget would never end them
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
        self.managers = [SlotManager(setup, slot) for slot in setup.slots]
        self.halt: Halt | None = None
        self.at_once = False
        self.failures = self.without_progress = 0
        self.measurers: dict[str, Attempt] = {}  # of each variant's untuned model
        self.began = self.last_news = time.monotonic()
        self.next_store = self.next_time_check = 0.0
        self.store_down_since: float | None = None
        self.told: set[str] = set()
        store.database.patience = 1.0  # trials must be heard while the database is locked

    def run(self) -> Halt | None:
        with signals.caught() as received:
            try:
                while not self.finished():
                    self.heed(received)
                    self.listen()
                    self.keep_to_time()
                    self.use_store()
                    self.screen.show(self.claims.study, self.all_trials, len(self.managers))
                    time.sleep(TICK_SECONDS if time.monotonic() - self.last_news < 0.3 else QUIET_TICK_SECONDS)
            finally:
                self.clear_up()
        return self.halt

    def attempts(self) -> list[Attempt]:
        return [manager.attempt for manager in self.managers if manager.attempt]

    def all_trials(self) -> list[TrialRecord]:
        return list(
            (self.claims.trials | {attempt.trial.number: attempt.trial for attempt in self.attempts()}).values()
        )

    def finished(self) -> bool:
        if self.halt is None:
            return self.claims.revision >= 0 and not self.claims.open and not self.claims.has_work()
        # With the store down, results wait in their folders for the next run.
        unsaved = [
            attempt for attempt in self.attempts() if attempt.trial.state == "running" or not self.store_is_down()
        ]
        return not unsaved

    def store_is_down(self) -> bool:
        return self.store_down_since is not None and time.monotonic() - self.store_down_since > 5

    def pause(self, halt: Halt) -> None:
        """Begins to end the run. The first halt holds, unless the run could have gone on by itself after it."""
        if self.halt is None or (self.halt.cause is HaltCause.SCORER_CHANGED and halt.cause is not self.halt.cause):
            self.halt = halt
            saving = (attempt for attempt in self.attempts() if self.spec.resumable or self.setup.will_save(attempt))
            if any(attempt.trial.state == "running" for attempt in saving):
                self.screen.say("Pausing: running trials are saving checkpoints. Ctrl-C stops them now.")

    def heed(self, received: list[int]) -> None:
        while received:
            number = received.pop(0)
            self.at_once |= self.halt is not None and number == signal.SIGINT
            self.pause(Halt(HaltCause.SIGNAL, f"Paused by {signal.Signals(number).name}.", signal_number=number))
        if self.spec.sweep.timeout and time.monotonic() - self.began > self.spec.sweep.timeout:
            self.pause(Halt(HaltCause.TIMEOUT, f"Paused: sweep.timeout ({self.spec.sweep.timeout:g}s) is up."))
        if any(manager.warned for manager in self.managers):
            sentence = f"Paused: {launchers.active().NAME} is pre-empting this job."
            self.pause(Halt(HaltCause.SIGNAL, sentence, signal_number=signal.SIGUSR1))
        if all(manager.misses >= MOST_FAILURES for manager in self.managers):
            self.pause(Halt(HaltCause.NO_WORKERS, f"Halted: {launchers.active().NAME} starts no worker on any node."))
        if self.claims.me.stop_requested:
            self.pause(Halt(HaltCause.STOP_REQUESTED, "Paused by sweeper stop."))
        if self.halt is not None:
            for manager in self.managers:
                manager.pause(self.at_once)

    def listen(self) -> None:
        for manager in self.managers:
            gone, attempt = manager.worker_is_gone(), manager.attempt
            if attempt is not None and attempt.trial.state == "running":
                known = len(attempt.trial.history)
                attempt.listen(self.claims.untuned(attempt.trial.variant), self.judge)
                self.screen.evaluated(self.spec, attempt.trial, known)
                if (
                    not known
                    and attempt.trial.history
                    and self.spec.sweep.metric not in attempt.trial.history[0].scores
                ):
                    self.check_objective(attempt.trial)
                if attempt.started_over:
                    self.say_once(_STARTED_OVER)
                if attempt.is_often_cut:
                    self.say_once(
                        often_cut_text("Over a tenth of a trial's", self.spec.sweep.generation.max_new_tokens)
                    )
                manager.watch(gone)
                may_free_budget = len(attempt.trial.history) > known and self.claims.idle_at is not None
                if attempt.trial.state != "running" or may_free_budget:
                    self.hurry()
            elif attempt is None and self.halt is None and self.claims.has_work() and manager.reserve():
                self.hurry()

    def keep_to_time(self) -> None:
        """A budget of device time can run out between evaluations."""
        counts_time = isinstance(self.claims.study.budget, str)
        for manager in self.managers:
            manager.counts_time = counts_time
        if counts_time and time.monotonic() > self.next_time_check:
            self.next_time_check = time.monotonic() + 0.2
            for trial, stop in scheduler.out_of_time(self.claims.present_spec, self.all_trials(), self.claims.context):
                for manager in self.managers:
                    if manager.attempt and manager.attempt.trial is trial:
                        manager.end(stop)

    def hurry(self) -> None:
        self.last_news = time.monotonic()
        if self.store_down_since is None:
            self.next_store = 0.0

    def judge(self, trial: TrialRecord, untuned_loss: float | None) -> Stop | None:
        trials = self.all_trials()
        others, context = [other for other in trials if other is not trial], self.claims.search_context(trials)
        return scheduler.decide(self.claims.present_spec, trial, others, context, untuned_loss)

    def check_objective(self, trial: TrialRecord) -> None:
        """At the first report: a misspelt name would otherwise show only once whole trials have failed."""
        metric = self.spec.sweep.metric
        if not any(metric in point.scores for other in self.all_trials() for point in other.history):
            names = list(trial.history[0].scores)
            self.say_once(
                f"The script reports {', '.join(names) or 'nothing'}, but so far not sweep.metric, which is {metric}. "
                "If it never will, press Ctrl-C, correct sweep.metric, and run again."
            )

    def use_store(self) -> None:
        """One transaction saves what was heard and claims what comes next. Nothing is acted on until it holds."""
        if time.monotonic() < self.next_store:
            return
        try:
            with self.claims.transaction() as change:
                lost = self.save(change)
                held = {attempt.trial.number for attempt in self.attempts()}
                adopted = self.claims.adopt_orphans(change, held)
                claimed = self.claim(change)
                pruned = self.claims.prune_surplus(change)
        except StoreUnavailable as error:
            self.store_failed(error)
        else:
            self.store_worked()
            self.settle(lost, adopted, pruned)
            for manager, attempt in claimed:
                self.start(manager, attempt)
        self.next_store = time.monotonic() + (STORE_EVERY_SECONDS if self.store_down_since is None else 0.25)

    def save(self, change: StudyChange) -> list[Attempt]:
        lost = [attempt for attempt in self.attempts() if not self.claims.owns(attempt)]
        for attempt in self.attempts():
            if attempt not in lost:
                attempt.trial.stop_requested = self.claims.trials[attempt.trial.number].stop_requested
                if attempt.changed:
                    self.claims.save(change, attempt)
        return lost

    def claim(self, change: StudyChange) -> list[tuple[SlotManager, Attempt]]:
        claimed = []
        for manager in self.managers:
            if self.halt is None and not self.claims.me.stop_requested and self.claims.has_work():
                if manager.reserve() and (attempt := self.claims.claim(change, manager)):
                    claimed.append((manager, attempt))
                elif manager.locks is None and not manager.slot.nodes:
                    self.say_once(f"Waiting for {manager.slot.label}, which another sweeper is using.")
            elif manager.attempt is None:
                manager.retire()
                manager.release()
        return claimed

    def settle(self, lost: list[Attempt], adopted: list[Attempt], pruned: list[TrialRecord]) -> None:
        """Acts on what the store now holds: frees the slots of the attempts that are over, and tells of them."""
        ended = [(attempt.trial, attempt.ending) for attempt in adopted] + [(trial, None) for trial in pruned]
        for manager in self.managers:
            if (attempt := manager.attempt) is None:
                continue
            trial, attempt.unsaved, attempt.samples, attempt.changed = attempt.trial, [], None, False
            if attempt in lost:
                self.screen.say(f"Trial {trial.number} was taken over while this driver was out of touch; letting go.")
                manager.attempt = None
                manager.retire()
            elif attempt.ending is not None:
                manager.attempt = None
                ended.append((trial, attempt.ending))
                self.heed_ending(trial, attempt.ending)
            elif trial.stop_requested:
                attempt.end("stopped", ON_REQUEST)
                manager.retire()
        for trial, ending in ended:
            self.announce(trial, ending)
        self.free_disk([trial for trial, _ in ended])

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

    def heed_ending(self, trial: TrialRecord, ending: Ending) -> None:
        """Halts the run if the way in which an attempt ended shows that others would fare no better."""
        self.count_progress(trial)
        if ending.cause is Cause.DISK_FULL:
            self.disk_full()
        elif ending.cause is Cause.SCORER_FAILED:
            advice = "No training is lost. Mend the scorer, or raise its timeout."
            self.pause(Halt(HaltCause.SCORER_FAILED, f"{ending.account}\n{advice}"))
        elif ending.cause is Cause.SCORER_CHANGED:
            self.pause(Halt(HaltCause.SCORER_CHANGED, str(ending.account)))
        elif trial.error and trial.variant in self.claims.study.faults:
            self.variant_failed(trial)
        elif not may_blame_its_variant(trial):  # `Claims` sets such a variant aside
            self.count_failure(trial)

    def count_progress(self, trial: TrialRecord) -> None:
        if trial.progress:
            self.without_progress = 0
        elif not trial.is_open and not may_blame_its_variant(trial):
            self.without_progress += 1
        if self.without_progress >= MOST_WITHOUT_PROGRESS and self.claims.study.budget is not None:
            sentence = f"Halted: {MOST_WITHOUT_PROGRESS} trials in a row ended with no progress."
            self.pause(Halt(HaltCause.NO_PROGRESS, sentence))

    def count_failure(self, trial: TrialRecord) -> None:
        cannot_load = trial.state == "oom" and not trial.started and self.spec.kind.knows_training
        if trial.state == "failed" or cannot_load:
            self.failures += 1
            if self.failures >= MOST_FAILURES:
                sentence = f"Halted: {MOST_FAILURES} trials in a row failed. Trial {trial.number}: {trial.error}"
                self.pause(Halt(HaltCause.TRIALS_FAIL, sentence))
        elif not trial.is_open:
            self.failures = 0

    def variant_failed(self, trial: TrialRecord) -> None:
        if self.claims.study.sound_variants:
            label = self.spec.variant(trial.variant).label
            self.say_once(f"The variant {label} gets no more trials in this run, and the others go on.")
        else:
            self.pause(Halt(HaltCause.TRIALS_FAIL, f"Halted: no variant can run. Trial {trial.number}: {trial.error}"))

    def start(self, manager: SlotManager, attempt: Attempt) -> None:
        trial = attempt.trial
        wanted = self.claims.study.variant(trial.variant).lacks_baseline(self.spec) and self.claims.study.parent is None
        # A trial chooses its weights by the limits, so it cannot wait for another to measure what they start from.
        needs_it = any(limit.is_relative for limit in self.spec.sweep.limits.values())
        if wanted and not trial.checkpoint and (needs_it or self.measurers.get(trial.variant) not in self.attempts()):
            self.measurers[trial.variant] = attempt
        how = f"goes on from {trial.progress:.0%}" if trial.attempts > 1 else "started"
        self.screen.say(
            f"Trial {trial.number} {how} on {manager.slot.label}: {params_text(trial.params)}".removesuffix(": "),
            routine=True,
        )
        try:
            manager.start(attempt, measure_baseline=self.measurers.get(trial.variant) is attempt)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.disk_full()

    def disk_full(self) -> None:
        self.at_once = True  # there is no room for checkpoints
        where = self.claims.study.folder.path
        sentence = f"Paused: the disk that holds {where} is full. Nothing is lost; free some space."
        self.pause(Halt(HaltCause.DISK_FULL, sentence))

    def store_failed(self, error: StoreUnavailable) -> None:
        file = self.claims.store.database.file
        if file and (isinstance(error, StoreFull) or crash.disk_is_full(file.parent)):
            self.disk_full()
        self.store_down_since = self.store_down_since or time.monotonic()
        if self.store_is_down():
            self.say_once(f"{error}\n  Training goes on. Results wait on disk until the database is back.")

    def store_worked(self) -> None:
        if self.store_is_down():
            self.screen.say("The database is back.")
            self.told.clear()
        self.store_down_since = None

    def say_once(self, line: str) -> None:
        if line not in self.told:
            self.told.add(line)
            self.screen.say(line)

    def clear_up(self) -> None:
        for manager in self.managers:
            manager.attempt = None
            manager.retire()
        deadline = time.monotonic() + 30
        while not all([manager.worker_is_gone() for manager in self.managers]) and time.monotonic() < deadline:  # noqa: C419
            time.sleep(TICK_SECONDS)
        for manager in self.managers:
            manager.release()
        self.claims.store.database.patience = 1.0 if self.store_is_down() else 60.0
        with contextlib.suppress(StoreUnavailable):
            self.claims.leave()
