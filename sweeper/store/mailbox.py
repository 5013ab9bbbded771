"""How other hosts reach a SQLite file that only one host may open: they read a copy, and leave requests."""

import contextlib
import json
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweeper.errors import InputError, RunError, SweeperError
from sweeper.protocol.folders import write_atomically
from sweeper.store import leases

REPLY_SECONDS = 90.0  # a network filesystem may cache a folder's listing for a minute


class Mailbox:
    def __init__(self, file: Path) -> None:
        self.file, self.folder = file, file.with_name(f"{file.name}.post")
        self.copy = self.folder / "copy.db"
        self.lease = self.folder / "holder.json"  # names the host and the job that hold the file, while they rewrite it

    def read_lease(self) -> dict[str, Any] | None:
        try:
            lease = dict(json.loads(self.lease.read_text()))
        except (OSError, ValueError):
            return None
        return lease if lease["expires"] > time.time() else None

    def holder(self) -> str | None:
        lease = self.read_lease()
        return lease["host"] if lease and lease["host"] != leases.this_host() else None

    def hold(self, job: str) -> None:
        lease = {"host": leases.this_host(), "job": job, "expires": time.time() + leases.lease_seconds()}
        write_atomically(self.lease, json.dumps(lease))

    def publish(self) -> None:
        self.folder.mkdir(exist_ok=True)
        partial = self.folder / f".{uuid.uuid4().hex}"
        try:
            with (
                contextlib.closing(sqlite3.connect(f"{self.file.as_uri()}?mode=rw", uri=True, timeout=30)) as source,
                contextlib.closing(sqlite3.connect(partial)) as target,
            ):
                source.backup(target)
            partial.replace(self.copy)
        finally:
            partial.unlink(missing_ok=True)

    def ask(self, request: dict[str, Any]) -> Any:
        letter = self.folder / f"{time.time_ns()}-{uuid.uuid4().hex}.request"
        write_atomically(letter, json.dumps(request))
        deadline, answer = time.monotonic() + REPLY_SECONDS, letter.with_suffix(".reply")
        try:
            while not answer.exists():
                if time.monotonic() > deadline or (self.holder() is None and letter.exists()):
                    raise RunError("The driver that holds the database did not answer. Try again.")
                time.sleep(0.1)
            reply = json.loads(answer.read_text())
        finally:
            letter.unlink(missing_ok=True)
            answer.unlink(missing_ok=True)
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]

    @contextlib.contextmanager
    def served(self, job: str, handle: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
        """Holds the file for this host, keeps the copy fresh, and answers each request with `handle`."""
        self.publish()
        self.hold(job)
        done = threading.Event()
        thread = threading.Thread(target=self._serve, args=(job, handle, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(30)
            self.lease.unlink(missing_ok=True)

    def _serve(self, job: str, handle: Callable[[dict[str, Any]], Any], done: threading.Event) -> None:
        next_copy = 0.0
        while not done.wait(0.5):
            with contextlib.suppress(OSError, sqlite3.Error):  # a view must not fail the study
                self.hold(job)
                replies = {}
                for request, reply in self._requests():
                    try:
                        replies[reply] = {"result": handle(request)}
                    except SweeperError as error:
                        replies[reply] = {"error": str(error)}
                if replies or time.monotonic() > next_copy:
                    began = time.monotonic()
                    self.publish()
                    next_copy = began + max(1.0, 30 * (time.monotonic() - began))  # a large file is copied less often
                for reply, body in replies.items():
                    write_atomically(reply, json.dumps(body))

    def _requests(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """Each request once, with the file for its reply."""
        for letter in sorted(self.folder.glob("*.request")):
            with contextlib.suppress(FileNotFoundError):
                request = json.loads(letter.read_text())
                letter.unlink()
                yield request, letter.with_suffix(".reply")
