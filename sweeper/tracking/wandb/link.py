"""Starts the W&B publisher and hears from it. However it fares, the study is not affected."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from sweeper.store.database import STORAGE_VARIABLE, Database
from sweeper.store.records import StudyRecord
from sweeper.wording import Say

_NOT_INHERITED = (
    # These would override each run's id or project, or tie it to another program's W&B service.
    "WANDB_SWEEP_ID", "WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_LAUNCH",
    # These would add another program's config, notes or paths to each run.
    "WANDB_CONFIG_PATHS", "WANDB_SWEEP_PARAM_PATH", "WANDB_NOTES", "WANDB_PROGRAM", "WANDB_GIT_REMOTE_URL",
)  # fmt: skip
_LAST_WORDS = ("done", "busy", "disabled")
_PUBLISHER = (sys.executable, "-P", "-m", "sweeper.tracking.wandb.publisher")


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return {"WANDB_ERROR_REPORTING": "false"} | inherited


def probe(mode: str, project_folder: Path) -> tuple[str, str]:
    """Returns what a run would be (`online`, `offline` or `disabled`), and why it would not be online."""
    command = [*_PUBLISHER, "probe", mode, str(project_folder)]
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True, timeout=60, check=True)
    if not done.stdout:
        return "offline", "the W&B client did not start"
    word, _, reason = done.stdout.strip().partition(" ")
    return word, reason


def is_disabled(study: StudyRecord) -> bool:
    """Tells whether there is no need to start a publisher. W&B's settings files are for the publisher to read."""
    return "disabled" in (study.spec.wandb.mode, os.environ.get("WANDB_MODE"))


class WandbLink:
    """Runs a publisher, and passes on to the user what it says. Each of its lines is a word and perhaps a text."""

    def __init__(self, database: Database, study: StudyRecord, say: Say, task: str = "follow") -> None:
        self.study = study
        self.say = say
        self.task = task
        self.sync_command = f"sweeper sync {study.name}{database.option}"
        self.heard: Counter[str] = Counter()  # by word
        self.told: set[str] = set()  # what is not to be said again
        self.last_heard = time.monotonic()
        variables = _environment()
        variables[STORAGE_VARIABLE] = database.url.render_as_string(hide_password=False)  # never on a command line
        study.folder.path.mkdir(parents=True, exist_ok=True)
        with study.folder.wandb_log.open("ab") as log:
            self.process = subprocess.Popen(
                [*_PUBLISHER, task, study.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=variables,
                start_new_session=True,
            )
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                word, _, text = line.strip().partition(" ")
                self.heard[word] += 1
                self.last_heard = time.monotonic()
                self._tell(word, text)
                if word in _LAST_WORDS:
                    return

    def _tell(self, word: str, text: str) -> None:
        if word == "offline":
            self.say(
                f"W&B is offline ({text}). Runs go to {self.study.folder.wandb}\n  To upload them: {self.sync_command}"
            )
        elif word == "online":
            self.say(f"W&B: project {self.study.spec.wandb.project}, group {self.study.name}.")
        elif word == "view":
            self.say(f"W&B view of the study: {text}")
        elif word == "resent":
            self._say_once(f"W&B: {text} was deleted there, so it goes by a new id.", about=f"resent {text}")
        elif word == "failed":
            what, _, cause = text.partition(": ")
            self._say_once(f"W&B did not get {what}: {cause}", about=cause)  # a wrong key fails every trial alike
        elif word == "disabled" and self.task == "sync":
            self.say(f"W&B is disabled ({text}), so nothing was sent or written.")

    def _say_once(self, line: str, about: str) -> None:
        if about not in self.told:
            self.told.add(about)
            self.say(line)

    def close(self, patience: float, in_all: float | None = None) -> bool:
        """Lets the publisher catch up, ends it, and tells whether it did catch up.

        It waits while there is progress at least every `patience` seconds, and at most `in_all` seconds.
        """
        assert self.process.stdin is not None
        self.last_heard = time.monotonic()
        deadline = self.last_heard + (in_all or math.inf)
        try:
            self.process.stdin.close()
            while self.listener.is_alive() and time.monotonic() < min(self.last_heard + patience, deadline):
                self.listener.join(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        if self.heard["done"] and not self.heard["failed"]:
            return True
        if not self.heard["busy"] and not self.heard["disabled"]:
            self.say(f"W&B is behind the store (see {self.study.folder.wandb_log}). Run: {self.sync_command}")
        return False
