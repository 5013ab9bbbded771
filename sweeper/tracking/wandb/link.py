"""Starts the W&B publisher and hears from it. However it fares, the study is not affected."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from sweeper.store.database import STORAGE_VARIABLE, Database
from sweeper.store.records import StudyRecord

_NOT_INHERITED = (
    # These would override each run's id or project, or tie it to another program's W&B service.
    "WANDB_SWEEP_ID", "WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_LAUNCH",
    # These would add another program's config, notes or paths to each run.
    "WANDB_CONFIG_PATHS", "WANDB_SWEEP_PARAM_PATH", "WANDB_NOTES", "WANDB_PROGRAM", "WANDB_GIT_REMOTE_URL",
)  # fmt: skip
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
    """Whether there is no need to start a publisher. W&B's settings files are for the publisher to read."""
    return "disabled" in (study.spec.wandb.mode, os.environ.get("WANDB_MODE"))


class WandbLink:
    def __init__(
        self, database: Database, study: StudyRecord, say: Callable[[str], None], task: str = "follow"
    ) -> None:
        self.study = study
        self.say = say
        self.task = task
        self.sync_command = f"sweeper sync {study.name}{database.option}"
        self.heard: Counter[str] = Counter()
        self.told: set[str] = set()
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
                word, _, reason = line.strip().partition(" ")
                self.heard[word] += 1
                self.last_heard = time.monotonic()
                if word == "offline":
                    self.say(
                        f"W&B is offline ({reason}). Runs go to {self.study.folder.wandb}\n"
                        f"  To upload them: {self.sync_command}"
                    )
                elif word == "online":
                    self.say(f"W&B: project {self.study.spec.wandb.project}, group {self.study.name}.")
                elif word == "view":
                    self.say(f"W&B view of the study: {reason}")
                elif word == "resent" and line not in self.told:
                    self.told.add(line)
                    self.say(f"W&B: {reason} was deleted there, so it goes by a new id.")
                elif word == "failed":
                    what, _, cause = reason.partition(": ")
                    if cause not in self.told:  # a wrong key fails every trial alike
                        self.told.add(cause)
                        self.say(f"W&B did not get {what}: {cause}")
                elif word == "disabled":
                    if self.task == "sync":
                        self.say(f"W&B is disabled ({reason}), so nothing was sent or written.")
                    return
                elif word in ("done", "busy"):
                    return

    def close(self, patience: float, in_all: float | None = None) -> bool:
        """Waits while it makes progress at least every `patience` seconds. True if it caught up."""
        assert self.process.stdin is not None
        began = self.last_heard = time.monotonic()
        try:
            self.process.stdin.close()
            while self.listener.is_alive() and time.monotonic() < min(
                self.last_heard + patience, began + (in_all or 1e9)
            ):
                self.listener.join(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        caught_up = bool(self.heard["done"]) and not self.heard["failed"]
        if not (caught_up or self.heard["busy"] or self.heard["disabled"]):
            self.say(f"W&B is behind the store (see {self.study.folder.wandb_log}). Run: {self.sync_command}")
        return caught_up
