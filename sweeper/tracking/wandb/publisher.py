"""Copies a study from the store to W&B, in a process of its own: `python -m ... follow|sync STUDY`.

While following, it watches until its standard input closes and then catches up. It prints one line for each trial
that it finishes, and the libraries' chatter goes to standard error.
"""

import contextlib
import dataclasses
import functools
import os
import select
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import wandb
from filelock import BaseFileLock, FileLock, Timeout

from sweeper.errors import StoreUnavailable, redact
from sweeper.search.budget import is_finished
from sweeper.store import answers
from sweeper.store.database import Database, choose_url
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore, require_study
from sweeper.store.views import held_out_scores, winner_of
from sweeper.tracking.wandb import access, runs, summary
from sweeper.tracking.wandb.access import Offline, Switch, read_switch, why_offline
from sweeper.tracking.wandb.files import Destination, WandbFolder


@dataclasses.dataclass(frozen=True)
class _OpenRun:
    run: Any
    sent: int  # how many points of its trial's curve it has


class Publisher:
    """Publishes each trial as a run, and the finished study as a summary run. Offline, it writes them to files."""

    def __init__(self, store: StudyStore, study: StudyRecord, switch: Switch | None, syncing: bool) -> None:
        self.store = store
        self.study = study
        self.switch = switch
        self.files = WandbFolder(self.study.folder.wandb)
        self.files.uploads.mkdir(parents=True, exist_ok=True)
        self.syncing = syncing
        self.revision = -1  # the store's, when its trials were last read
        self.pending: dict[int, TrialRecord] = {}  # trials that have changed, and are yet to be published
        self.live: dict[int, _OpenRun] = {}  # by the trial's number
        self.refused: set[int] = set()  # trials that are not tried again until they end
        self.online = False
        self.uploads_count = True  # false if they went to another project, entity or server

    def prepare_client(self) -> None:
        """Keeps the client's logs and copies of tables out of ~ and /tmp. Call it before the client starts."""
        os.environ["WANDB_DATA_DIR"] = str(self.files.staging)
        os.environ["WANDB_CACHE_DIR"] = str(self.files.scratch())
        tempfile.tempdir = str(self.files.scratch())  # not $TMPDIR, where its socket needs a short path
        access.pass_on_certificates(self.files.certificates)

    def choose_mode(self) -> None:
        place = access.destination(self.study.spec.wandb)
        if offline := why_offline(self.study.spec.wandb.mode, self.switch, self.syncing):
            self.uploads_count = self.files.uploads_went_to(place)
            self.go_offline(offline)
        else:
            self.go_online(place)

    def go_online(self, place: Destination) -> None:
        self.online = True
        self.uploads_count = True
        say("online")
        try:
            entity = place.entity or wandb.Api(timeout=runs.WAIT_SECONDS).default_entity
        except Exception:  # if the runs fail too, they tell why
            entity = None
            log_error()
        self.files.upload_to(dataclasses.replace(place, entity=entity))
        try:
            if not self.files.view.exists():
                self.files.view.write_text(summary.save_view(self.study, entity))
            say(f"view {self.files.view.read_text()}")
        except Exception as error:  # the runs matter more
            log_error()
            say(f"failed the saved view: {cause_of(error)}")

    def go_offline(self, offline: Offline) -> None:
        self.online = False
        say(f"offline {offline.reason}")
        if self.syncing and offline.is_fault:
            say(f"failed the study: {offline.reason}")

    @contextlib.contextmanager
    def sending(self, what: str) -> Iterator[None]:
        """Catches whatever W&B raises, since the store still has it all.

        A refusal concerns one run, and is reported. Silence concerns them all, so the publisher goes offline.
        """
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            log_error()
            # The client retries a conflict until its time is up, as it does an outage.
            if time.monotonic() - began < runs.WAIT_SECONDS or "HTTP 409" in str(error):
                say(f"failed {what}: {cause_of(error)}")
            else:
                self.go_offline(Offline(f"the server failed: {type(error).__name__}", is_fault=True))

    def is_uploaded(self, trial: TrialRecord) -> bool:
        return self.uploads_count and self.files.uploaded(runs.run_id(self.study, trial.number)).exists()

    def summarise(self) -> None:
        """Tags the winner and publishes the table of trials, if the study is finished."""
        with self.store.read() as reader:
            trials = reader.trials()
        winner = winner_of(self.study, trials)
        if winner is None or not is_finished(self.study, trials):
            return
        if not self.online:
            self.files.write_for(access.destination(self.study.spec.wandb))

        note = self.files.summarised(self.online)
        noted = []
        if note.exists():
            noted = [int(word) for word in note.read_text().split()]
        is_tested = held_out_scores(self.study, winner.number) is not None
        shown = [winner.number, len(trials), int(self.study.spec.wandb.answers), int(is_tested)]
        if noted == shown:
            return

        retagged = [trials[number] for number in {winner.number, *noted[:1]}]  # the winner, and the one before it
        if not self.online:
            self.summarise_offline(trials, winner, retagged)
        elif not self.summarise_online(trials, winner, retagged):
            return
        note.write_text(" ".join(map(str, shown)))

    def summarise_online(
        self, trials: Sequence[TrialRecord], winner: TrialRecord, retagged: Sequence[TrialRecord]
    ) -> bool:
        """Tells whether the server took it all. After a refusal the rest is still sent, but not after an outage."""
        taken = []
        for trial in retagged:
            taken.append(self.retag(trial, wins=trial is winner))
            if not self.online:
                return False
        taken.append(self.upload_summary(trials, winner))
        return all(taken)

    def summarise_offline(
        self, trials: Sequence[TrialRecord], winner: TrialRecord, retagged: Sequence[TrialRecord]
    ) -> None:
        for trial in retagged:
            if not self.is_uploaded(trial):
                self.write_offline(trial, wins=trial is winner)
        shutil.rmtree(self.files.staging, ignore_errors=True)  # the tables of the summary that this one replaces
        id = runs.summary_id(self.study)
        run = self.open_summary(id)
        written = Path(run.dir).parent
        summary.write_summary(run, self.study, trials, winner, self.answers_of(winner))
        self.files.keep_offline(id, written)

    def answers_of(self, winner: TrialRecord) -> list[answers.Row]:
        if not self.study.spec.wandb.answers:
            return []
        with self.store.read() as reader:
            return answers.most_changed_first(reader, winner)

    def open_summary(self, id: str) -> Any:
        name = f"{self.study.name} summary"
        return runs.start(self.study, id, name=name, kind="summary", folder=self.files.scratch(), online=self.online)

    def upload_summary(self, trials: Sequence[TrialRecord], winner: TrialRecord) -> bool:
        with self.sending("the summary"):
            run = open_online("the summary", runs.summary_id(self.study), self.open_summary)
            summary.write_summary(run, self.study, trials, winner, self.answers_of(winner))
            return True
        return False

    def open_trial(self, trial: TrialRecord, wins: bool = False) -> Any:
        return open_online(
            f"trial {trial.number}",
            runs.run_id(self.study, trial.number),
            lambda id: runs.open_run(self.study, trial, id, self.files.scratch(), online=True, wins=wins),
        )

    def retag(self, trial: TrialRecord, wins: bool) -> bool:
        points = self.curve(trial, 0)
        with self.sending(f"trial {trial.number}"):
            run = self.open_trial(trial, wins)
            runs.log_points(run, points, 0)  # the run is a new one, if the old one was deleted
            runs.close_run(run, self.study, trial)
            return True
        return False

    def catch_up(self) -> None:
        """Publishes the trials that have changed since it last did."""
        self.reread_study()
        with self.store.read() as reader:
            self.pending |= {trial.number: trial for trial in reader.trials(changed_after=self.revision)}
            self.revision = reader.revision
        offline_ids = functools.cache(self.prepare_offline)  # at most once a round, and only if it is needed
        for trial in list(self.pending.values()):
            if trial.attempts and not self.is_uploaded(trial):
                self.publish_trial(trial, offline_ids)
            del self.pending[trial.number]

    def reread_study(self) -> None:
        """Starts afresh if another driver has joined with another project or entity."""
        with self.store.read() as reader:
            study = reader.study
        if access.destination(study.spec.wandb) == access.destination(self.study.spec.wandb):
            self.study = study
            return
        self.leave()
        self.study = study
        self.revision = -1
        self.refused = set()
        self.choose_mode()

    def prepare_offline(self) -> set[str]:
        """Returns the ids of the offline runs, after removing any that name another destination."""
        self.files.write_for(access.destination(self.study.spec.wandb))
        return self.files.offline_ids()

    def publish_trial(self, trial: TrialRecord, offline_ids: Callable[[], set[str]]) -> None:
        waits_for_its_end = trial.is_open and trial.number in self.refused
        if self.online and not waits_for_its_end:
            self.upload(trial)
        # Offline, a run is written once, when its trial ends: resuming one would start a second folder.
        if trial.is_open or self.is_uploaded(trial):
            return
        if runs.run_id(self.study, trial.number) not in offline_ids():
            self.write_offline(trial)
            say("written")

    def curve(self, trial: TrialRecord, start: int) -> list[dict[str, Any]]:
        with self.store.read() as reader:
            return reader.curve(trial.number, start)

    def upload(self, trial: TrialRecord, last: bool = False) -> None:
        """Sends the trial's new points. Its run stays open while it is, unless this is the `last` that we send."""
        opened = self.live.get(trial.number)
        sent = opened.sent if opened else 0
        points = self.curve(trial, sent)
        self.live.pop(trial.number, None)
        self.refused.add(trial.number)  # until all has gone well
        is_lost = False
        with self.sending(f"trial {trial.number}"):
            run = opened.run if opened else self.open_trial(trial)
            runs.log_points(run, points, sent)
            if trial.is_open and not last:
                self.live[trial.number] = _OpenRun(run, sent + len(points))
            else:
                try:
                    self.close_online(run, trial)
                except runs.DataRefused:
                    if not opened:
                        raise
                    is_lost = True  # it may have been deleted since we opened it
            self.refused.remove(trial.number)
        if is_lost:
            self.upload(trial, last)

    def close_online(self, run: Any, trial: TrialRecord) -> None:
        """Closes the run, and notes that the server has all of it if its trial has ended."""
        runs.close_run(run, self.study, trial)
        if not trial.is_open:
            self.files.uploaded(runs.run_id(self.study, trial.number)).touch()
            say("uploaded")

    def write_offline(self, trial: TrialRecord, wins: bool = False) -> None:
        points = self.curve(trial, 0)
        id = runs.run_id(self.study, trial.number)
        run = runs.open_run(self.study, trial, id, self.files.scratch(), online=False, wins=wins)
        written = Path(run.dir).parent
        runs.log_points(run, points, 0)
        runs.close_run(run, self.study, trial)
        self.files.keep_offline(id, written)

    def leave(self) -> None:
        """Closes the runs that are still open."""
        with self.store.read() as reader:
            paused = [reader.trial(number) for number in self.live]
        for trial in paused:
            if self.online:
                self.upload(trial, last=True)
        self.live.clear()

    def publish(self) -> None:
        """Follows the study until standard input closes, unless it only syncs. Then it publishes what is left."""
        lock = FileLock(self.files.lock)
        if not self.syncing:
            self.follow(lock)
        if not self.take_over(lock):
            say("busy")
            return
        self.catch_up()
        self.leave()
        self.summarise()
        say("done")

    def follow(self, lock: BaseFileLock) -> None:
        while True:
            if self.take_over(lock):
                with contextlib.suppress(StoreUnavailable):  # the next round tries again
                    self.catch_up()
            closed, _, _ = select.select([sys.stdin], [], [], 1.0)
            if closed:
                return

    def take_over(self, lock: BaseFileLock) -> bool:
        """Tells whether this publisher serves the study, and begins to if it can.

        Only one does at a time, however many drivers the study has.
        """
        if lock.is_locked:
            return True
        try:
            lock.acquire(timeout=5 if self.syncing else 0)
        except Timeout:
            return False
        shutil.rmtree(self.files.scratch(), ignore_errors=True)
        self.prepare_client()
        self.choose_mode()
        return True


def open_online(what: str, id: str, start_as: Callable[[str], Any]) -> Any:
    # An old server takes a whole timeout to refuse an id, and the driver waits only while it hears from us.
    return runs.first_not_deleted(id, start_as, on_deleted=lambda: say(f"resent {what}"))


def cause_of(error: Exception) -> str:
    first_line = redact(str(error)).strip().partition("\n")[0]
    return first_line[:300] or type(error).__name__


def log_error() -> None:
    print(redact(traceback.format_exc()), file=sys.stderr, flush=True)


def say(line: str) -> None:
    print(redact(line), flush=True)  # if the driver is gone this raises, which ends the process


def probe(mode: str, project_folder: Path) -> None:
    switch = read_switch(project_folder)
    if switch and switch.disabled:
        say(f"disabled {switch.reason}")
    elif offline := why_offline(mode, switch, syncing=False):
        say(f"offline {offline.reason}")
    else:
        say("online")


def publish(name: str, syncing: bool) -> None:
    store = require_study(Database(choose_url(None)), name)
    with store.read() as reader:
        study = reader.study
    switch = read_switch(Path(study.workdir))
    if switch and switch.disabled:
        say(f"disabled {switch.reason}")
    else:
        Publisher(store, study, switch, syncing).publish()


def main(task: str, *arguments: str) -> None:
    os.nice(10)
    try:
        if task == "probe":
            probe(mode=arguments[0], project_folder=Path(arguments[1]))
        else:
            publish(name=arguments[0], syncing=task == "sync")
    except Exception:
        log_error()
    os._exit(0)  # W&B's exit hooks wait for a dead server


if __name__ == "__main__":
    main(*sys.argv[1:])
