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

Handler = Callable[[dict[str, Any]], Any]  # takes a request, and returns its result


class Mailbox:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.folder = file.with_name(f"{file.name}.post")
        self.copy = self.folder / "copy.db"
        self.lease = self.folder / "holder.json"  # names the host and the job that hold the file, while they rewrite it

    def read_lease(self) -> dict[str, Any] | None:
        """Returns the lease, unless there is none or it has expired."""
        try:
            lease = dict(json.loads(self.lease.read_text()))
        except (OSError, ValueError):
            return None
        return lease if lease["expires"] > time.time() else None

    def holder(self) -> str | None:
        """Returns the host that holds the file, if that is another."""
        lease = self.read_lease()
        if lease is None or lease["host"] == leases.this_host():
            return None
        return str(lease["host"])

    def hold(self, job: str) -> None:
        lease = {"host": leases.this_host(), "job": job, "expires": time.time() + leases.lease_seconds()}
        write_atomically(self.lease, json.dumps(lease))

    def publish(self) -> None:
        """Replaces the copy that other hosts read."""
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
        """Leaves a request for the host that holds the file, waits, and returns its result."""
        request_file = self.folder / f"{time.time_ns()}-{uuid.uuid4().hex}.request"
        reply_file = request_file.with_suffix(".reply")
        write_atomically(request_file, json.dumps(request))
        deadline = time.monotonic() + REPLY_SECONDS
        try:
            while not reply_file.exists():
                if time.monotonic() > deadline or (self.holder() is None and request_file.exists()):
                    raise RunError("The driver that holds the database did not answer. Try again.")
                time.sleep(0.1)
            reply = json.loads(reply_file.read_text())
        finally:
            request_file.unlink(missing_ok=True)
            reply_file.unlink(missing_ok=True)
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]

    @contextlib.contextmanager
    def served(self, job: str, handle: Handler) -> Iterator[None]:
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

    def _serve(self, job: str, handle: Handler, done: threading.Event) -> None:
        next_copy = 0.0
        while not done.wait(0.5):
            with contextlib.suppress(OSError, sqlite3.Error):  # a view must not fail the study
                self.hold(job)
                replies = {reply_file: _reply(request, handle) for request, reply_file in self._requests()}
                if replies or time.monotonic() > next_copy:
                    began = time.monotonic()
                    self.publish()
                    next_copy = began + max(1.0, 30 * (time.monotonic() - began))  # a large file is copied less often
                for reply_file, reply in replies.items():
                    write_atomically(reply_file, json.dumps(reply))

    def _requests(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """Yields each request once, with the file for its reply."""
        for request_file in sorted(self.folder.glob("*.request")):
            with contextlib.suppress(FileNotFoundError):
                request = json.loads(request_file.read_text())
                request_file.unlink()
                yield request, request_file.with_suffix(".reply")


def _reply(request: dict[str, Any], handle: Handler) -> dict[str, Any]:
    try:
        return {"result": handle(request)}
    except SweeperError as error:
        return {"error": str(error)}
