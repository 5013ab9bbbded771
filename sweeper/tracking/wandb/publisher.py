"""Copies a study from the store to W&B, in a process of its own: `python -m ... follow|sync STUDY`.

While following, it watches until its standard input closes and then catches up. It prints one line for each trial
that it finishes, and the libraries' chatter goes to standard error.
"""

import contextlib
import dataclasses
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
from filelock import FileLock, Timeout

from sweeper.errors import StoreUnavailable, redact
from sweeper.search.budget import is_finished
from sweeper.store import answers
from sweeper.store.database import Database, choose_url
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore, require_study
from sweeper.store.views import held_out_scores, winner_of
from sweeper.tracking.wandb import access, runs, summary
from sweeper.tracking.wandb.access import Offline, Switch, own_switch, why_offline
from sweeper.tracking.wandb.files import WandbFolder


class Publisher:
    def __init__(self, store: StudyStore, study: StudyRecord, switch: Switch | None, syncing: bool) -> None:
        self.store = store
        self.study = study
        self.switch = switch
        self.files = WandbFolder(self.study.folder.wandb)
        self.files.uploads.mkdir(parents=True, exist_ok=True)
        self.syncing = syncing
        self.revision = -1
        self.pending: dict[int, TrialRecord] = {}
        self.live: dict[int, tuple[Any, int]] = {}  # open runs, and how many points each has
        self.refused: set[int] = set()  # trials that are not tried again until they end
        self.online = False
        self.uploads_count = True  # false if they went to another project, entity or server

    def prepare_client(self) -> None:
        """Call before the client starts. By default it leaves its logs and copies of tables in ~ and /tmp."""
        os.environ["WANDB_DATA_DIR"] = str(self.files.staging)
        os.environ["WANDB_CACHE_DIR"] = str(self.files.scratch())
        tempfile.tempdir = str(self.files.scratch())  # not $TMPDIR, where its socket needs a short path
        access.pass_on_certificates(self.files.certificates)

    def choose_mode(self) -> None:
        place = access.destination(self.study.spec.wandb)
        if offline := why_offline(self.study.spec.wandb.mode, self.switch, self.syncing):
            self.uploads_count = self.files.uploads_went_to(place)
            return self.go_offline(offline)
        self.online = self.uploads_count = True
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
        """Whatever W&B raises, the store still has it all. A refusal concerns one run; silence concerns them all."""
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
        """Once no trial runs: tags the winner, and publishes the table of trials."""
        with self.store.read() as reader:
            trials = reader.trials()
        winner, online = winner_of(self.study, trials), self.online
        if winner is None or not is_finished(self.study, trials):
            return
        if not online:
            self.files.write_for(access.destination(self.study.spec.wandb))
        note = self.files.summarised(online)
        before = [int(word) for word in note.read_text().split()] if note.exists() else []
        is_tested = held_out_scores(self.study, winner.number) is not None
        shown = [winner.number, len(trials), int(self.study.spec.wandb.answers), int(is_tested)]
        if before == shown:
            return
        changed = [trials[number] for number in {winner.number, *before[:1]}]
        if online:
            done = [self.online and self.retag(trial, wins=trial is winner) for trial in changed]
            done.append(self.online and self.upload_summary(trials, winner))
            if not all(done):
                return
        else:
            for trial in changed:
                if not self.is_uploaded(trial):
                    self.write_offline(trial, wins=trial is winner)
            shutil.rmtree(self.files.staging, ignore_errors=True)  # the tables of the summary that this one replaces
            run = self.open_summary(runs.summary_id(self.study))
            written = Path(run.dir).parent
            summary.write_summary(run, self.study, trials, winner, self.answers_of(winner))
            self.files.remove_offline(runs.summary_id(self.study))
            written.rename(self.files.path / written.name)
        note.write_text(" ".join(map(str, shown)))

    def answers_of(self, winner: TrialRecord) -> list[answers.Row]:
        with self.store.read() as reader:
            return answers.most_changed_first(reader, winner) if self.study.spec.wandb.answers else []

    def open_summary(self, id: str) -> Any:
        return runs.start(self.study, id, f"{self.study.name} summary", "summary", self.files.scratch(), self.online)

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
        with self.store.read() as reader:
            study = reader.study
        if access.destination(study.spec.wandb) != access.destination(self.study.spec.wandb):
            self.leave()  # another driver has joined with another project or entity
            self.study, self.revision, self.refused = study, -1, set()
            self.choose_mode()
        self.study = study
        with self.store.read() as reader:
            self.pending |= {trial.number: trial for trial in reader.trials(changed_after=self.revision)}
            self.revision = reader.revision
        written: set[str] | None = None
        for trial in list(self.pending.values()):
            if trial.attempts and not self.is_uploaded(trial):
                if self.online and not (trial.is_open and trial.number in self.refused):
                    self.upload(trial)
                # Offline, a run is written once, when its trial ends: resuming one would start a second folder.
                if not trial.is_open and not self.is_uploaded(trial):
                    if written is None:
                        self.files.write_for(access.destination(self.study.spec.wandb))
                        written = self.files.offline_ids()
                    if runs.run_id(self.study, trial.number) not in written:
                        self.write_offline(trial)
                        say("written")
            del self.pending[trial.number]

    def curve(self, trial: TrialRecord, start: int) -> list[dict[str, Any]]:
        with self.store.read() as reader:
            return reader.curve(trial.number, start)

    def upload(self, trial: TrialRecord, last: bool = False) -> None:
        """The run stays open while its trial is, unless this is the `last` that we send."""
        run, sent = self.live.get(trial.number, (None, 0))
        points, was_open, lost = self.curve(trial, sent), run is not None, False
        self.live.pop(trial.number, None)
        self.refused.add(trial.number)
        with self.sending(f"trial {trial.number}"):
            run = run or self.open_trial(trial)
            runs.log_points(run, points, sent)
            if trial.is_open and not last:
                self.live[trial.number] = (run, sent + len(points))
            else:
                try:
                    runs.close_run(run, self.study, trial)
                except runs.DataRefused:
                    if not was_open:
                        raise
                    lost = True  # it may have been deleted since we opened it
                if not trial.is_open and not lost:
                    self.files.uploaded(runs.run_id(self.study, trial.number)).touch()
                    say("uploaded")
            self.refused.remove(trial.number)
        if lost:
            self.upload(trial, last)

    def write_offline(self, trial: TrialRecord, wins: bool = False) -> None:
        points, id = self.curve(trial, 0), runs.run_id(self.study, trial.number)
        run = runs.open_run(self.study, trial, id, self.files.scratch(), online=False, wins=wins)
        written = Path(run.dir).parent
        runs.log_points(run, points, 0)
        runs.close_run(run, self.study, trial)
        self.files.remove_offline(id)
        written.rename(self.files.path / written.name)

    def leave(self) -> None:
        with self.store.read() as reader:
            paused = [reader.trial(number) for number in self.live]
        for trial in paused:
            if self.online:
                self.upload(trial, last=True)
        self.live.clear()

    def publish(self) -> None:
        """One publisher at a time serves a study, however many drivers it has."""
        lock, last_round = FileLock(self.files.lock), self.syncing
        while True:
            if not lock.is_locked:
                with contextlib.suppress(Timeout):
                    lock.acquire(timeout=5 if self.syncing else 0)
                    shutil.rmtree(self.files.scratch(), ignore_errors=True)
                    self.prepare_client()
                    self.choose_mode()
            if lock.is_locked:
                with contextlib.suppress(*(() if last_round else (StoreUnavailable,))):
                    self.catch_up()
            if last_round:
                break
            last_round = bool(select.select([sys.stdin], [], [], 1.0)[0])
        if lock.is_locked:
            self.leave()
            self.summarise()
        say("done" if lock.is_locked else "busy")


def open_online(what: str, id: str, start_as: Callable[[str], Any]) -> Any:
    # An old server takes a whole timeout to refuse an id, and the driver waits only while it hears from us.
    return runs.first_not_deleted(id, start_as, on_deleted=lambda: say(f"resent {what}"))


def cause_of(error: Exception) -> str:
    return redact(str(error)).strip().partition("\n")[0][:300] or type(error).__name__


def log_error() -> None:
    print(redact(traceback.format_exc()), file=sys.stderr, flush=True)


def say(line: str) -> None:
    print(redact(line), flush=True)  # if the driver is gone this raises, which ends the process


def probe(mode: str, project_folder: Path) -> None:
    switch = own_switch(project_folder)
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
    switch = own_switch(Path(study.workdir))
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
