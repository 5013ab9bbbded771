"""Copies a study from the store to W&B, in a process of its own: `python -m ... STUDY follow|sync`.

While following, it watches until its standard input closes and then catches up. It prints one line for each trial
that it finishes, and the libraries' chatter goes to standard error.
"""

import contextlib
import os
import select
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

import httpx
import wandb
from filelock import FileLock, Timeout
from wandb.sdk.lib.wbauth import read_netrc_auth

from sweeper.errors import StoreUnavailable, redact
from sweeper.store.database import Database, choose_url
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyStore, require_study
from sweeper.store.views import winner_of
from sweeper.tracking import wandb_runs, wandb_summary
from sweeper.tracking.wandb_files import WandbFolder


def why_offline(mode: str, syncing: bool) -> str | None:
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun") and (mode != "online"):
        return "WANDB_MODE says so"
    if mode == "offline" and not syncing:
        return "wandb.mode says so"
    address = wandb.setup().settings.base_url
    keys = (os.environ.get("WANDB_API_KEY"), os.environ.get("WANDB_IDENTITY_TOKEN_FILE"), read_netrc_auth(host=address))
    if not any(keys):
        return "there is no API key; wandb login sets one"
    try:
        if httpx.head(address, timeout=3).status_code < 500:
            return None
    except httpx.HTTPError:
        pass
    return f"{address} does not answer"


class Publisher:
    def __init__(self, store: StudyStore, syncing: bool) -> None:
        self.store = store
        with store.read() as reader:
            self.study = reader.study
        self.files = WandbFolder(self.study.folder.wandb)
        self.files.uploads.mkdir(parents=True, exist_ok=True)
        self.syncing = syncing
        self.revision = -1
        self.pending: dict[int, TrialRecord] = {}
        self.live: dict[int, tuple[Any, int]] = {}  # open runs, and how many points each has
        self.online = False

    def choose_mode(self) -> None:
        reason = why_offline(self.study.spec.wandb.mode, self.syncing)
        self.online = reason is None
        say(f"offline {reason}" if reason else "online")
        if self.online:
            try:
                if not self.files.view.exists():
                    self.files.view.write_text(wandb_summary.save_view(self.study))
                say(f"view {self.files.view.read_text()}")
            except Exception:  # the runs matter more
                print(redact(traceback.format_exc()), file=sys.stderr)

    def summarise(self) -> None:
        """Once no trial runs: tags the winner, and publishes the table of trials."""
        with self.store.read() as reader:
            trials = reader.trials()
        winner, note = winner_of(self.study, trials), self.files.summarised(self.online)
        if winner is None or len(trials) < self.study.target or any(trial.is_open for trial in trials):
            return
        before = [int(word) for word in note.read_text().split()] if note.exists() else []
        if before == [winner.number, len(trials)]:
            return
        for trial in (trials[number] for number in {winner.number, *before[:1]}):
            if self.online:
                run = wandb_runs.open_run(self.study, trial, self.files.scratch(), True, wins=trial is winner)
                wandb_runs.close_run(run, self.study, trial)
            elif not self.files.uploaded(wandb_runs.run_id(self.study, trial.number)).exists():
                self.write_offline(trial, wins=trial is winner)
        written = wandb_summary.write_summary(self.study, trials, winner, self.files.scratch(), self.online)
        if not self.online:
            self.files.remove_offline(wandb_runs.summary_id(self.study))
            written.rename(self.files.path / written.name)
        note.write_text(f"{winner.number} {len(trials)}")

    def catch_up(self) -> None:
        with self.store.read() as reader:
            self.study = reader.study
            self.pending |= {trial.number: trial for trial in reader.trials(changed_after=self.revision)}
            self.revision = reader.revision
        written = self.files.offline_ids() if any(not trial.is_open for trial in self.pending.values()) else set()
        for trial in list(self.pending.values()):
            id = wandb_runs.run_id(self.study, trial.number)
            if trial.attempts and not self.files.uploaded(id).exists():
                if self.online:
                    self.upload(trial, id)
                # Offline, a run is written once, when its trial ends: resuming one would start a second folder.
                if not self.online and not trial.is_open and id not in written:
                    self.write_offline(trial)
                    say("written")
            del self.pending[trial.number]

    def curve(self, trial: TrialRecord, start: int) -> list[dict[str, Any]]:
        with self.store.read() as reader:
            return reader.curve(trial.number, start)

    def upload(self, trial: TrialRecord, id: str) -> None:
        run, sent = self.live.get(trial.number, (None, 0))
        points = self.curve(trial, sent)
        try:
            run = run or wandb_runs.open_run(self.study, trial, self.files.scratch(), online=True)
            wandb_runs.log_points(run, points, sent)
            self.live[trial.number] = (run, sent + len(points))
            if not trial.is_open:
                del self.live[trial.number]
                wandb_runs.close_run(run, self.study, trial)
                self.files.uploaded(id).touch()
                say("uploaded")
        except Exception as error:  # whatever W&B raises, the store still has it all
            print(redact(traceback.format_exc()), file=sys.stderr)
            self.online = False
            say(f"offline the server failed: {type(error).__name__}")

    def write_offline(self, trial: TrialRecord, wins: bool = False) -> None:
        points = self.curve(trial, 0)
        run = wandb_runs.open_run(self.study, trial, self.files.scratch(), online=False, wins=wins)
        written = Path(run.dir).parent
        wandb_runs.log_points(run, points, 0)
        wandb_runs.close_run(run, self.study, trial)
        self.files.remove_offline(wandb_runs.run_id(self.study, trial.number))
        written.rename(self.files.path / written.name)

    def leave(self) -> None:
        with self.store.read() as reader:
            paused = [(run, reader.trial(number)) for number, (run, _) in self.live.items()]
        for run, trial in paused if self.online else ():
            wandb_runs.close_run(run, self.study, trial)

    def publish(self) -> None:
        """One publisher at a time serves a study, however many drivers it has."""
        lock, last_round = FileLock(self.files.lock), self.syncing
        while True:
            if not lock.is_locked:
                with contextlib.suppress(Timeout):
                    lock.acquire(timeout=5 if self.syncing else 0)
                    shutil.rmtree(self.files.scratch(), ignore_errors=True)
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


def say(line: str) -> None:
    print(line, flush=True)  # if the driver is gone this raises, which ends the process


def main(name: str, task: str) -> None:
    os.nice(10)
    try:
        if task == "probe":  # `name` is then a mode
            say(why_offline(name, syncing=False) or "")
        else:
            Publisher(require_study(Database(choose_url(None)), name), syncing=task == "sync").publish()
    except Exception:
        print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
    os._exit(0)  # W&B's exit hooks wait for a dead server


if __name__ == "__main__":
    main(*sys.argv[1:])
